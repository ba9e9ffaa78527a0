#!/bin/sh
# compile SOURCE: makes $ONCEVM_PROGRAM from a Rust source.
source=$1
job=${ONCEVM_PROGRAM%/*}
log=$job/diagnostics

# Nobody sees the warnings of a build that succeeds, and they would bury the errors of one that fails.
compile() {
    rustc --edition "$1" -O -A warnings --crate-name main --crate-type bin --sysroot /usr \
        -C strip=debuginfo -C link-arg=/usr/local/lib/oncevm/report.o \
        -C link-arg=/usr/local/lib/oncevm/case.o -o "$ONCEVM_PROGRAM" "$source" 2>"$log"
}

compile 2021 && exit
if grep -Eq '^(error|help|note| += ).*(Rust|edition) 2024' "$log"; then
    compile 2024 && exit
fi

cat "$log" >&2
# An error's place is on the line after it.
awk '/^error/ {
    error = $0
    if (getline > 0 && sub(/^ *--> /, "")) error = $0 ": " error
    type = "CompileError"
    if (error ~ /error\[E0601\]/) type = "MissingMain"
    if (error ~ /error\[E0(432|463|583)\]/) type = "MissingImport"
    print type ": " error
    exit
}' "$log" >"$job/error"
exit 1
