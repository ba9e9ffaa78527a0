# shellcheck shell=bash
# Sourced by the other scripts.

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 1
}

# Development downloads live outside the checkout, so that clones share them.
dev_cache=${ONCEVM_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/oncevm-dev}

# Tests add, damage and remove images, so they never get the user's store.
# Their images serve no one else, so a mirror that lags behind will do.
use_test_store() { export ONCEVM_HOME=${ONCEVM_TEST_HOME:-$dev_cache/store} ONCEVM_DEBIAN_FROZEN=1; }

# lock_cache NAME FILE sets $cache to a directory keyed by FILE's content, locked until we exit.
lock_cache() {
    cache=$(realpath -m "$dev_cache/$1-$(sha256sum <"$2" | cut -c1-12)")
    mkdir -p "$cache"
    exec 9>"$cache/lock"
    flock 9
}

# unpack_packages DIR PACKAGE... needs no root and installs nothing.
unpack_packages() {
    local dir=$1 log deb
    shift
    mkdir -p "$dir"
    if ! log=$(cd "$dir" && apt-get download "$@" 2>&1); then
        die "$log"$'\n'"cannot download $*: 'apt-get update' may help"
    fi
    for deb in "$dir"/*.deb; do
        dpkg-deb -x "$deb" "$dir"
        rm "$deb"
    done
}

# debian_root DIR SUITE PACKAGE... makes a Debian system as an image's root is made, on any host.
debian_root() {
    local checkout=${BASH_SOURCE[0]%/*}/../..
    env -C "$checkout" cargo build --quiet --release --workspace --bin debian-root >&2 &&
        env -C "$checkout" ONCEVM_DEBIAN_FROZEN=1 "${CARGO_TARGET_DIR:-target}/release/debian-root" \
            "$(realpath -m "$1")" "${@:2}" >&2
}

# copy_images ONCEVM STORE IMAGE... fills a new store for the Intel rig, whose disk gets a copy of it.
copy_images() {
    local image
    for image in "${@:3}"; do
        "$1" image build --no-snapshot "$image"
        "$1" image export "$image" "$2.tar"
        ONCEVM_HOME=$2 "$1" image import "$2.tar"
    done >/dev/null
}

# need COMMAND PACKAGE
need() { command -v "$1" >/dev/null || die "$1 is missing: install the $2 package"; }

# Cargo.toml pins Rust. A rust-toolchain.toml would make rustup download that very release.
pinned_rust() { sed -n 's/^rust-version = "\(.*\)"$/\1/p' "${BASH_SOURCE[0]%/*}/../../Cargo.toml"; }
rust_version() { rustc --version | sed 's/^rustc \([0-9]*\.[0-9]*\).*/\1/'; }
