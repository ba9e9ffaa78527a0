#!/bin/sh
[ -z "$HTTPS_PROXY" ] || exec python3 -P -m pip "$@"
echo "pip: this VM has no network. Name what you need in the \`packages\` of the request." >&2
exit 1
