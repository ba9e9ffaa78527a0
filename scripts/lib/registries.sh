# shellcheck shell=bash
# The rig has no network, so pip and npm there are pointed at local copies.

# copy_packages NAME 'WHEEL...' 'SOURCE...' 'NPM-PACKAGE...' sets $machine to a command that runs
# another in a rig that has them. The wheels are for the image `python`.
copy_packages() {
    local wheels sources modules
    read -ra wheels <<<"${2//$'\n'/ }"
    read -ra sources <<<"${3//$'\n'/ }"
    read -ra modules <<<"${4//$'\n'/ }"
    need npm npm
    lock_cache "$1" <(echo "3.13 $*")
    # shellcheck disable=SC2154 # lock_cache sets it.
    if [[ ! -e $cache/ready ]]; then
        say "downloading the packages into $cache (once)"
        python3 -m pip download --quiet --only-binary :all: --python-version 3.13 --dest "$cache/wheels" \
            --platform=manylinux{_2_34,_2_28,_2_27,_2_17,2014}_x86_64 "${wheels[@]}"
        ((${#sources[@]} == 0)) ||
            python3 -m pip download --quiet --no-deps --no-binary "$(IFS=,; echo "${sources[*]%%=*}")" \
                --dest "$cache/wheels" "${sources[@]}"
        mkdir -p "$cache/project" "$cache/npm"
        npm install --prefix "$cache/project" --ignore-scripts --no-audit --no-fund --loglevel=error \
            --libc=glibc "${modules[@]}" >&2
        npm query --prefix "$cache/project" ':root *' | jq -r '.[] | "\(.name)@\(.version)"' | sort -u |
            xargs npm pack --loglevel=error --pack-destination "$cache/npm" >/dev/null
        touch "$cache/ready"
    fi
    # shellcheck disable=SC2034 # The caller uses it.
    machine=(env ONCEVM_RIG_CPUS=1 PIP_NO_INDEX=1 "PIP_FIND_LINKS=$cache/wheels"
        scripts/rig python3 scripts/rig.d/npm_registry.py "$cache/npm")
}
