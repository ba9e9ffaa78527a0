# shellcheck shell=bash
# For the parts of scripts/test-deploy, which gives them the directory $work.
# shellcheck disable=SC2154

# shellcheck source=scripts/lib/common.sh
source scripts/lib/common.sh

readonly token=deploy-test

# podman keeps all that it has in $work, and makes no cgroup.
podman() {
    command podman --root "$work/podman" --runroot "$work/run" --tmpdir "$work/tmp" --runtime crun \
        --cgroup-manager cgroupfs --events-backend none "$@"
}

# crun does not start on a mix of cgroups v1 and v2, even to use neither. Call this in a mount namespace.
hide_hybrid_cgroups() { ! mountpoint --quiet /sys/fs/cgroup/unified || umount /sys/fs/cgroup/unified; }

# Makes an authority, and its certificate for the service and the collector.
make_certificates() {
    local new=(openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2)
    mkdir "$work/tls"
    "${new[@]}" -subj /CN=authority -out "$work/tls/ca.crt" -keyout "$work/ca.key" 2>/dev/null
    "${new[@]}" -subj /CN=oncevm -out "$work/tls/tls.crt" -keyout "$work/tls/tls.key" \
        -CA "$work/tls/ca.crt" -CAkey "$work/ca.key" -addext basicConstraints=CA:FALSE \
        -addext subjectAltName=DNS:oncevm,IP:127.0.0.1 2>/dev/null
    chmod -R a+rX "$work/tls"
}

# Prints deploy/oncevm.toml with a token, and with TLS as its comment says.
configuration() {
    sed -e "s/^token_sha256 = .*/token_sha256 = ['$(printf %s "$token" | sha256sum | cut -c 1-64)']/" \
        -e '/^#\[tls\]/,/^#key/s/^#//' -e 's/^python = 4/python = 1/' deploy/oncevm.toml
}

# until_it_works COMMAND [ARG...] polls. Only a failing test reaches the limit.
until_it_works() {
    local limit=$((SECONDS + 900))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < limit)) || { "$@" || die "this never worked: $*"; }
        sleep 0.5
    done
}

# call ADDRESS PATH [CURL-ARG...] asks the service at that address, as a tenant.
call() {
    curl --silent --show-error --fail-with-body --noproxy '*' --cacert "$work/tls/ca.crt" \
        --connect-to "oncevm:7878:$1:7878" --oauth2-bearer "$token" "https://oncevm:7878$2" "${@:3}"
}

# expect WHAT FOUND WANTED
expect() {
    [[ $2 == "$3" ]] || die "$1 is '$2', not '$3'"
    echo "$1: $2"
}
