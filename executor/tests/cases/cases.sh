#!/bin/bash
# Ordinary code that has broken other sandboxes. The first argument chooses the case.

repeat() {
    printf -v text "%$2s" ''
    printf %s "${text// /$1}"
}

case $1 in
alternate)
    out=$(repeat o 50000) err=$(repeat e 50000)
    for _ in {1..20}; do
        printf %s "$out"
        printf %s "$err" >&2
    done
    ;;
write) repeat x "$2" ;;
sleep) echo early && sleep 1000 ;;
coffee) repeat "$(repeat ☕ 100)" 1000 ;;
bytes) printf 'a\xff\0b' ;;
complain) echo warning >&2 ;;
count) read -r text; echo "${#text}" ;;
background) sleep 1000 & echo hi ;;
kill) kill -TERM $$ ;;
exit) exit 143 ;;
hog) echo early && tail /dev/zero ;;
random) echo $RANDOM$RANDOM$RANDOM ;;
date) echo "$EPOCHSECONDS" ;;
system)
    cd ~ && touch x
    cat <(cat /dev/stdin) >/dev/stderr
    TZ=Asia/Tokyo date -d @0 +%-H
    ;;
esac
