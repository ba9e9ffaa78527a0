#!/bin/sh
# compile SOURCE COMPILER [FLAG...]: makes $ONCEVM_PROGRAM from a C or C++ source.
source=$1
shift
job=${ONCEVM_PROGRAM%/*}
log=$job/diagnostics

link() {
    "$@" /usr/local/lib/oncevm/start.o -lm -o "$ONCEVM_PROGRAM"
}

# From an archive the linker takes only what is missing, so another file's `main` does no harm.
link_with_other_sources() {
    case $source in
    *.c) pattern='.*\.c' ;;
    *) pattern='.*\.\(cpp\|cc\|cxx\)' ;;
    esac
    work=$(mktemp -d)
    trap 'rm -r "$work"' EXIT
    find . -type f -regex "$pattern" ! -path "./$source" -printf '%P\n' | sort >"$work/sources"
    [ -s "$work/sources" ] || return 1
    count=0
    while IFS= read -r other; do
        count=$((count + 1))
        "$@" -c "$other" -o "$work/$count.o" && ar qc "$work/others.a" "$work/$count.o"
    done <"$work/sources" 2>"$work/log"
    [ -e "$work/others.a" ] && link "$@" "$source" "$work/others.a" 2>"$log" && return
    cat "$log" >>"$work/log"
    cp "$work/log" "$log"
    return 1
}

link "$@" "$source" 2>"$log" && exit
if grep -q 'undefined reference to' "$log" && ! grep -q "undefined reference to .main'" "$log"; then
    link_with_other_sources "$@" && exit
fi

cat "$log" >&2
# Context and warnings may come first, and quoted source lines are indented.
first=$(grep -E -m1 '^[^ ].*: ((fatal )?error: |undefined reference|multiple definition)' "$log")
case $first in
'') exit 1 ;;
*"undefined reference to "?"main'") report='MissingMain: the program has no function named main' ;;
*'fatal error: '*': No such file or directory') report="MissingImport: $first" ;;
*) report="CompileError: ${first#/usr/bin/*ld: }" ;;
esac
printf '%s\n' "$report" >"$job/error"
exit 1
