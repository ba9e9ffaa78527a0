# shellcheck shell=bash
# Sourced by the other scripts.

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 1
}

# Development downloads live outside the checkout, so that clones share them.
cache_dir() { printf '%s\n' "${ONCEVM_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/oncevm-dev}"; }

# Names a cache entry after the files that define it.
content_key() { cat -- "$@" | sha256sum | cut -c1-12; }

# need COMMAND PACKAGE
need() { command -v "$1" >/dev/null || die "$1 is missing: install the $2 package"; }
