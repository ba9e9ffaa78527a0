# shellcheck shell=bash
# Runs every step even if one fails, so that a single run shows every failure.

results=() failed=0

# step TITLE COMMAND [ARG...]
step() {
    local title=$1 start=$SECONDS result=ok
    shift
    printf '\n== %s\n' "$title"
    "$@" || result=FAILED failed=1
    results+=("$(printf '%-6s %5d s  %s' "$result" $((SECONDS - start)) "$title")")
}

finish() {
    printf '%s\n' '' "${results[@]}"
    exit "$failed"
}
