# shellcheck shell=bash
# Finds the tests that a rig is to run.

# test_programs 'PACKAGE...' [CARGO-ARG...] builds tests. For each test program of those packages it
# prints the package's directory, the program and its kind, separated by tabs.
test_programs() {
    need jq jq
    # A package ID ends in "#NAME@VERSION", or in "/NAME#VERSION" if the directory has that name.
    cargo test --release --no-run --message-format json-render-diagnostics "${@:2}" |
        jq -r --arg names "${1// /|}" '
            select(.executable and .profile.test)
            | select(.package_id | test("#(\($names))@|/(\($names))#[0-9]"))
            | [(.manifest_path | rtrimstr("/Cargo.toml")), .executable, .target.kind[0]] | @tsv' | sort
}

# list_tests PROGRAMS [TEST-ARG...] prints the directory, the program and the name of each test.
list_tests() {
    local home program name
    while IFS=$'\t' read -r home program _; do
        "$program" --list "${@:2}" | sed -n 's/: test$//p' | while read -r name; do
            printf '%s\t%s\t%s\n' "$home" "$program" "$name"
        done
    done <<<"$1"
}
