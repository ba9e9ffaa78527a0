# shellcheck shell=bash
# What the scripts that drive E2B's SDKs share.

# shellcheck source=scripts/lib/common.sh
source scripts/lib/common.sh
use_test_store

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export ONCEVM_BINARY=${ONCEVM_BINARY:-$target/release/oncevm} PYTHONDONTWRITEBYTECODE=1

# use_node VERSION puts that release of Node, or a later one, on the PATH.
use_node() {
    local found prefix=$dev_cache/node-$1
    found=$(node -p process.versions.node 2>/dev/null || echo 0)
    ! printf '%s\n' "$1" "$found" | sort --version-sort --check=quiet || return 0
    if [[ ! -e $prefix/ready ]]; then
        command -v micromamba >/dev/null ||
            die "E2B's SDK needs Node $1 or later: install that, or micromamba to fetch it"
        say "installing Node into $prefix (once)"
        rm -rf "$prefix"
        micromamba create --yes --quiet --prefix "$prefix" --override-channels \
            --channel conda-forge "nodejs>=$1" >&2
        touch "$prefix/ready"
    fi
    PATH=$prefix/bin:$PATH
}

quiet_npm() { npm "$@" --ignore-scripts --no-audit --no-fund --loglevel=error >&2; }

# Installs the pinned JavaScript SDKs once, and tells the tests where they are.
use_pinned_javascript() {
    use_node 20.18.1
    need npm npm
    lock_cache e2b-javascript tests/e2b/javascript/package-lock.json
    if [[ ! -e $cache/ready ]]; then
        say "installing E2B's JavaScript SDKs into $cache (once)"
        cp tests/e2b/javascript/package{,-lock}.json "$cache"
        quiet_npm ci --prefix "$cache"
        touch "$cache/ready"
    fi
    exec 9>&-
    export ONCEVM_NODE_MODULES=$cache/node_modules
}

# with_kvm COMMAND [ARG...] runs it in the rig if this host has no KVM.
with_kvm() {
    [[ $(scripts/host-kvm) != none ]] || set -- scripts/rig.d/retry "$@"
    "$@"
}
