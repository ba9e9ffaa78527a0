#!/bin/sh
# Stands in front of `go`, to explain a missing network and to let downloads join a job's packages.
set -eu
copy=/var/tmp/go-modules

if [ -z "${HTTPS_PROXY-}" ]; then
    case "$* " in
    'get '* | 'install '*@*)
        # shellcheck disable=SC2016 # The backticks are text.
        echo 'go: this VM has no network. Name what you need in the `packages` of the request.' >&2
        exit 1
        ;;
    esac
fi

# The volume is read-only, and Go takes only one module cache.
if [ "${GOMODCACHE-}" = /opt/packages/mod ]; then
    if [ -n "${HTTPS_PROXY-}" ] && [ ! -d $copy ]; then
        trap 'rm -rf $copy.$$' EXIT
        cp -R --no-preserve=mode "$GOMODCACHE" $copy.$$
        # Another `go` may have been quicker.
        mv -T $copy.$$ $copy 2>/dev/null || rm -r $copy.$$
    fi
    [ ! -d $copy ] || GOMODCACHE=$copy
fi
exec /usr/bin/go "$@"
