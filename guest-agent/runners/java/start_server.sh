#!/bin/sh
# Leaves a compile server for the snapshot, stopped so that its timers never wake a VM.
set -eu
state=/run/oncevm/job/javac
mkfifo $state.requests $state.replies
java @/usr/local/lib/oncevm/compiler.options oncevm.compiler.Server <>$state.requests >$state.replies &
read -r _ <$state.replies
kill -STOP $!
echo $! >$state.idle
