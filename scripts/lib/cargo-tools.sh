# shellcheck shell=bash
# Finds or installs the tools that scripts/fuzz and scripts/mutants need.

# shellcheck source=scripts/lib/common.sh
source scripts/lib/common.sh

dev_cache=$(realpath -m "${ONCEVM_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/oncevm-dev}")

# need_cargo_tool NAME VERSION puts it on the PATH.
need_cargo_tool() {
    local root=$dev_cache/$1-$2
    PATH=$root/bin:$PATH
    [[ $("$1" "${1#cargo-}" --version 2>/dev/null) != "$1 $2" ]] || return 0
    say "installing $1 into $root (once)"
    cargo install --debug --locked --root "$root" "$1@$2"
}

# Prints a directory with llvm-cov and llvm-profdata. They must match rustc's version of LLVM.
llvm_tools() {
    local major rustup conda dir
    major=$(rustc -vV | sed -n 's/^LLVM version: \([0-9]*\).*/\1/p')
    rustup=$(rustc --print target-libdir)/../bin conda=$dev_cache/llvm-$major
    for dir in "$rustup" "/usr/lib/llvm-$major/bin" "$conda/bin"; do
        [[ ! -x $dir/llvm-cov ]] || { echo "$dir" && return; }
    done
    say "installing the tools of LLVM $major (once)"
    if command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$conda" --override-channels --channel conda-forge \
            "llvm-tools=$major" >&2 && echo "$conda/bin"
    else
        rustup component add llvm-tools >&2 && echo "$rustup"
    fi
}
