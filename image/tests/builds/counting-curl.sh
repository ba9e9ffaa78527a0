#!/bin/sh
# Stands in front of curl: counts each build that downloads, and holds it while `hold` exists.
control=$(dirname "$0")
if grep -qs dists/bookworm/InRelease transfers; then
    echo called >>"$control/calls"
    # Wait in a grandchild that carries the directory's name, so that a test can look for survivors.
    sh -c 'while [ -e "$0/hold" ]; do sleep 0.02; done' "$control"
fi
PATH=${PATH#*:} exec curl "$@"
