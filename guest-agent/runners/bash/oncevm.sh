#!/bin/bash
# oncevm call NAME [JSON]: calls a host function that this run was granted, and prints its result.
# With - for JSON, it reads standard input.
LC_ALL=C

fail() {
    echo "oncevm: $*" >&2
    exit 1
}

[[ $1 == call && $2 =~ ^[[:alnum:]_.-]+$ && $# -le 3 ]] || fail "usage: oncevm call NAME [JSON]"
[[ $ONCEVM_GATEWAY ]] || fail "$2: this run has no grants"
body=${3-null}
[[ $body != - ]] || body=$(cat)
exec 3<>"/dev/tcp/127.0.0.1/${ONCEVM_GATEWAY##*:}" || exit
printf 'POST /call/%s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s' "$2" "${#body}" "$body" >&3
answer=$(cat <&3)
result=${answer#*$'\r\n\r\n'}
[[ $result ]] || fail "$2: the connection to the host broke"
[[ $answer == 'HTTP/1.1 200'* ]] || fail "$2: $(jq -r .error <<<"$result")"
printf '%s\n' "$result"
