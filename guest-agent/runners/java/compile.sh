#!/bin/sh
# compile SOURCE: makes the jar $ONCEVM_PROGRAM, in the snapshot's compile server if that is idle.
state=/run/oncevm/job/javac
entrypoint=${ONCEVM_ENTRYPOINT-}

# shellcheck disable=SC3013 # dash has -ef.
if [ "$PWD" = /workspace ] && [ -s $state.idle ] && read -r server <$state.idle &&
    [ "/proc/$server/fd/1" -ef $state.replies ]; then
    : >$state.idle
    kill -CONT "$server"
    printf '%s\n' $$ "$1" "$entrypoint" "$ONCEVM_PROGRAM" 1<>$state.requests
    # This ends without a line if the server dies.
    if read -r code <$state.replies; then
        # Its JIT compiler would compete with the program.
        kill -STOP "$server"
        echo "$server" >$state.idle
        exit "$code"
    fi
fi
exec java @/usr/local/lib/oncevm/compiler.options oncevm.compiler.Compiler \
    "$1" "$entrypoint" "$ONCEVM_PROGRAM"
