#!/bin/sh
# Starts the JVM that runs a job's jar: before the snapshot, or for one job with its arguments.
start=${ONCEVM_RUNNER-cold}
unset ONCEVM_RUNNER
options=@/usr/local/lib/oncevm/runner.options

if [ "$start" = warm ]; then
    # By default these timers would wake a waiting VM five times a second.
    exec java $options -XX:+UnlockDiagnosticVMOptions -XX:GuaranteedSafepointInterval=0 \
        -XX:AsyncDeflationInterval=60000 -XX:ServiceThreadCleanupInterval=60000 \
        --add-exports=java.base/jdk.internal.misc=ALL-UNNAMED \
        -cp /usr/local/lib/oncevm/runner.jar oncevm.runner.Runner warm
fi

exec java $options -cp "$ONCEVM_PROGRAM" oncevm.runner.Runner cold "$@"
