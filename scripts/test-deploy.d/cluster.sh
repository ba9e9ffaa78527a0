# shellcheck shell=bash
# A Kubernetes cluster of one node, in the namespaces of the script that sources this: etcd, the API
# server, the controllers, the scheduler, a kubelet on containerd, and CoreDNS. It has no kube-proxy.
# shellcheck disable=SC2154

readonly node_address=10.200.0.1
cluster=$work/cluster

fetch_cluster_tools() {
    lock_cache deploy-cluster "${BASH_SOURCE[0]%/*}/cluster-tools.txt"
    if [[ ! -e $cache/ready ]]; then
        need micromamba micromamba
        rm -rf "$cache"/{conda,debian}
        micromamba create --yes --quiet --prefix "$cache/conda" --override-channels \
            --channel conda-forge --file "${BASH_SOURCE[0]%/*}/cluster-tools.txt"
        debian_root "$cache/debian" trixie containerd
        touch "$cache/ready"
    fi
    tools=$cache
    exec 9>&-
}

in_background() { "$@" &>"$cluster/${1##*/}.log" & }

start_control_plane() {
    echo admin,admin,admin,system:masters >"$cluster/tokens"
    openssl genrsa -out "$cluster/accounts.key" 2048 2>/dev/null
    in_background etcd --data-dir "$cluster/etcd"
    in_background kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$cluster/certificates" \
        --advertise-address "$node_address" --service-cluster-ip-range 10.201.0.0/24 \
        --token-auth-file "$cluster/tokens" --service-account-issuer test \
        --service-account-{key,signing-key}-file="$cluster/accounts.key" \
        --kubelet-preferred-address-types InternalIP
    export KUBECONFIG=$cluster/kubeconfig
    {
        kubectl config set-cluster it --server https://127.0.0.1:6443 --insecure-skip-tls-verify
        kubectl config set-credentials it --token admin
        kubectl config set-context it --cluster it --user it
        kubectl config use-context it
    } >/dev/null
    until_it_works kubectl get --raw /readyz
    in_background kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
    in_background kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
    printf '.:53 {\nbind %s\nkubernetes cluster.local {\nkubeconfig %s it\n}\n}\n' \
        "$node_address" "$KUBECONFIG" >"$cluster/Corefile"
    in_background coredns -conf "$cluster/Corefile"
}

# In place of a device plugin, this runtime gives /dev/kvm to the containers named oncevm. It sets no
# limits, and names a version of the format that older releases of crun know.
write_runtime() {
    cat >"$cluster/runtime" <<END
#!/bin/sh
for word; do
    if [ "\${last:-}" = --bundle ]; then
        mv "\$word/config.json" "\$word/original.json"
        jq 'if .annotations["io.kubernetes.cri.container-name"] == "oncevm" then .linux.devices += [{
            path: "/dev/kvm", type: "c", major: 10, minor: $((0x$(stat -c %T /dev/kvm))), fileMode: 432, gid: 993
        }] else . end | del(.linux.resources, .process.oomScoreAdj) | .ociVersion = "1.0.2"' \\
            "\$word/original.json" >"\$word/config.json"
    fi
    last=\$word
done
exec crun --cgroup-manager disabled "\$@"
END
    chmod +x "$cluster/runtime"
}

start_node() {
    write_runtime
    mkdir "$cluster/cni"
    jq -n --arg state "$cluster/addresses" '{cniVersion: "0.4.0", name: "pods", plugins: [{
        type: "bridge", bridge: "pods", isGateway: true,
        ipam: {type: "host-local", subnet: "10.202.0.0/24", routes: [{dst: "10.200.0.0/24"}], dataDir: $state}
    }]}' >"$cluster/cni/pods.conflist"
    cat >"$cluster/containerd.toml" <<END
version = 2
root = "$cluster/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:latest"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = { bin_dir = "$tools/conda/lib/cni", conf_dir = "$cluster/cni" }
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options.BinaryName = "$cluster/runtime" }
END
    in_background containerd --config "$cluster/containerd.toml"
    until_it_works ctr version
    for image in pause oncevm haproxy; do
        podman save --quiet "localhost/$image" | ctr --namespace k8s.io images import - >/dev/null
    done
    jq -n --arg dns "$node_address" '{apiVersion: "kubelet.config.k8s.io/v1beta1", kind: "KubeletConfiguration",
        authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}, authorization: {mode: "AlwaysAllow"},
        clusterDNS: [$dns], clusterDomain: "cluster.local", resolvConf: "", cgroupsPerQOS: false,
        enforceNodeAllocatable: [], failSwapOn: false, makeIPTablesUtilChains: false, oomScoreAdj: 0,
        evictionHard: {"nodefs.available": "100Mi"}, imageGCHighThresholdPercent: 100,
        featureGates: {KubeletInUserNamespace: true}}' >"$cluster/kubelet.json"
    in_background kubelet --config "$cluster/kubelet.json" --kubeconfig "$KUBECONFIG" \
        --root-dir "$cluster/kubelet" --cert-dir "$cluster/certificates" --node-ip "$node_address"
    until_it_works kubectl wait --for condition=Ready node/node
    kubectl patch node node --subresource status --type merge \
        --patch '{"status": {"capacity": {"devices.kubevirt.io/kvm": "8"}}}' >/dev/null
}

start_cluster() {
    mkdir "$cluster"
    PATH=$tools/conda/bin:$cluster/bin:$PATH
    mkdir "$cluster/bin"
    ln -s "$tools"/debian/usr/bin/{containerd,containerd-shim-runc-v2,ctr} "$cluster/bin"
    hide_hybrid_cgroups
    # The kubelet would change the machine's settings and cgroups, and write to these directories.
    for path in /proc/sys/vm /proc/sys/kernel $(findmnt --list --noheadings --output TARGET --types cgroup,cgroup2); do
        mount --bind -o ro "$path" "$path"
    done
    # It insists on setting these, so it gets copies.
    for path in /proc/sys/{vm/{overcommit_memory,panic_on_oom},kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}}; do
        [[ -e $path ]] || continue
        cat "$path" >"$cluster/${path##*/}"
        mount --bind "$cluster/${path##*/}" "$path"
    done
    for path in /run /var/log /var/lib /usr/libexec /opt; do mount -t tmpfs tmpfs "$path"; done
    mount --make-rshared /
    hostname node
    ip link set lo up
    ip link add node type bridge
    ip address add "$node_address/24" dev node
    ip link set node up
    start_control_plane
    start_node
}
