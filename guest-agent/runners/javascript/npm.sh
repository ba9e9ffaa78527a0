#!/bin/sh
# npm and npx. Without a network they say so at once, where npm would try for over a minute.

name=${0##*/}
program=/opt/conda/lib/node_modules/npm/bin/$name-cli.js

refuse() {
    echo "$name: this VM has $1. Name what you need in the \`packages\` of the request." \
        'Their programs are then on the PATH.' >&2
    exit 1
}

# Runs a program that is installed already, which saves starting npm.
run_installed() {
    case $1 in -y | --yes | --no-install) shift ;; esac
    case $1 in '' | -* | */*) return ;; esac
    directory=${PWD%/} bins='' found=''
    while :; do
        bins=$bins$directory/node_modules/.bin:
        [ -x "$directory/node_modules/.bin/$1" ] && found=1
        [ -n "$directory" ] || break
        directory=${directory%/*}
    done
    if [ -n "$found" ] || [ -x "/usr/local/bin/$1" ]; then
        PATH=$bins$PATH exec "$@"
    fi
    # The project may have a program of that name itself.
    grep -qs '"bin"' package.json || needs_network=1
}

needs_network=''
if [ "$name" = npx ]; then
    run_installed "$@"
else
    for word; do
        case $word in
        -*) continue ;;
        install | i | add | ci | clean-install | install-test | it | update | up | upgrade)
            needs_network=1
            ;;
        esac
        break
    done
fi

[ -e "$program" ] || refuse 'no npm'
# A registry may also be granted as an upstream.
case "$HTTPS_PROXY${npm_config_registry-}${NPM_CONFIG_REGISTRY-} $*" in
[!\ ]* | *' --registry'* | *' --offline'*) ;;
*)
    [ -z "$needs_network" ] || refuse 'no network'
    export npm_config_offline=true
    ;;
esac
exec node "$program" "$@"
