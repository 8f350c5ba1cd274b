#!/bin/bash
# A real Kubernetes node, with no registry and no Docker. It needs root, and cgroup v1 or hybrid.
#
#   node.sh up [IMAGE.tar...] | pid | run COMMAND... | down
#
# K8S_BIN holds the Kubernetes programs, and K8S_DIR gets the node's files. The node lives in
# namespaces of its own, with no way out. There, / and the machine-wide sysctls are read-only.
# It always has the image localhost/busybox:dev. These variables change what `up` makes:
#
#   K8S_JOIN=DIR          node2, joined to the node1 whose K8S_DIR that is
#   K8S_FAMILY=6          an IPv6-only cluster, of one node
#   K8S_LEVEL=restricted  the Pod Security level of a namespace that names none
set -euo pipefail
STATE=${K8S_DIR:?} SELF=$(readlink -f "$0") JOIN=${K8S_JOIN:-}
CGROUP=$(basename "$STATE")
export PATH=${K8S_BIN:?}:$STATE/bin:/usr/sbin:/usr/bin:/sbin:/bin KUBECONFIG=$STATE/kubeconfig HOME=$STATE
if [ -n "$JOIN" ]; then N=2; else N=1; fi
if [ "${K8S_FAMILY:-4}" = 6 ]; then
    NODE_IP=fd77::1 PODS=fd88::/64 ALL_PODS=fd88::/64 SERVICES=fd96::/112 API_IP=fd96::1 ANY=::
else
    NODE_IP=10.77.0.$N PODS=10.88.$N.0/24 ALL_PODS=10.88.0.0/16 SERVICES=10.96.0.0/16 API_IP=10.96.0.1 ANY=0.0.0.0
fi

await() { # SECONDS COMMAND...
    local end=$((SECONDS + $1))
    shift
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < end)) || { echo "timed out: $*" >&2; return 1; }
        sleep 0.25
    done
}

# The node's process 1, as this machine numbers it, and only if it is still ours.
init_pid() {
    local parent
    parent=$(cat "$STATE/unshare.pid") && grep -qs "^0::.*/$CGROUP/sys" "/proc/$parent/cgroup" &&
        tr -d ' ' <"/proc/$parent/task/$parent/children" | grep .
}

join_cgroups() { # SUBFOLDER
    while read -r cgroup; do echo $BASHPID >"$cgroup/$1/cgroup.procs"; done <"$STATE/cgroups"
}

# In each hierarchy ours lies below the caller's, so the caller's limits still hold.
make_cgroups() {
    while IFS=: read -r _ controller path; do
        controller=${controller#name=}
        local cgroup=/sys/fs/cgroup/${controller:-unified}${path%/}/$CGROUP
        for folder in "$cgroup" "$cgroup/sys"; do
            mkdir "$folder"
            [ "$controller" != cpuset ] || for file in cpuset.cpus cpuset.mems; do
                cat "$folder/../$file" >"$folder/$file"
            done
        done
        echo "$cgroup" >>"$STATE/cgroups"
    done </proc/self/cgroup
}

make_image() { # NAME ENTRYPOINT
    local folder=images/$1
    mkdir -p "$folder"/root/{bin,tmp}
    cp /bin/busybox "$folder/root/bin/"
    for name in $(busybox --list | grep -vx busybox); do ln -s busybox "$folder/root/bin/$name"; done
    tar -C "$folder/root" -cf "$folder/layer.tar" .
    cat >"$folder/config.json" <<END
{"architecture": "$(dpkg --print-architecture)", "os": "linux", "config": {"Env": ["PATH=/bin"], "Entrypoint": $2},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum "$folder/layer.tar" | cut -c1-64)"]}}
END
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"localhost/$1:dev\"], \"Layers\": [\"layer.tar\"]}]" >"$folder/manifest.json"
    tar -C "$folder" -cf "$folder.tar" manifest.json config.json layer.tar
}

write_control_plane_configs() {
    openssl req -x509 -newkey rsa:2048 -nodes -days 7 -subj /CN=node -keyout key -out crt \
        -addext "subjectAltName=IP:127.0.0.1,IP:$NODE_IP,IP:$API_IP" -addext basicConstraints=CA:FALSE \
        -config /dev/null 2>/dev/null
    local token
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >tokens
    install -m 600 /dev/stdin kubeconfig <<END
apiVersion: v1
kind: Config
current-context: node
contexts: [{name: node, context: {cluster: node, user: admin}}]
clusters: [{name: node, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $STATE/crt}}]
users: [{name: admin, user: {token: "$token"}}]
END
    cat >admission.yaml <<END
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: PodSecurity
    configuration:
      apiVersion: pod-security.admission.config.k8s.io/v1
      kind: PodSecurityConfiguration
      defaults: {enforce: ${K8S_LEVEL:-privileged}}
END
    cat >audit.yaml <<END
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules: [{level: Metadata, userGroups: ["system:serviceaccounts:breaker"]}]
END
}

write_node_configs() {
    cat >containerd.toml <<END
version = 2
root = "$STATE/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:dev"
restrict_oom_score_adj = true   # otherwise no sandbox starts without CAP_SYS_RESOURCE
disable_apparmor = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$STATE/cni" }
registry = { config_path = "$STATE/registries" }
END
    # With ptp all that a pod sends is routed, so the node's firewall sees it.
    cat >cni/10.conflist <<END
{"cniVersion": "1.0.0", "name": "node", "plugins": [{"type": "ptp",
 "ipam": {"type": "host-local", "ranges": [[{"subnet": "$PODS"}]], "routes": [{"dst": "$ANY/0"}]}}]}
END
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
address: "$NODE_IP"
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failCgroupV1: false
protectKernelDefaults: true   # check the sysctls, never write them
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
failSwapOn: false
resolvConf: ""
syncFrequency: 3s   # how soon an edited ConfigMap reaches a pod
volumePluginDir: $STATE/volume-plugins
imageGCHighThresholdPercent: 100   # a collected image could never be pulled again
evictionHard: {memory.available: 100Mi}
END
}

seal() {
    mount -n -t tmpfs run /run # First, or mount(8) makes /run/mount on the machine.
    hostname node$N
    ip link set lo up
    echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
    ip address add $NODE_IP dev lo
    # A route to nowhere, since kube-proxy rejects for an empty Service only what can be forwarded.
    ip link add nowhere up type veth
    ip route add $SERVICES dev nowhere
    # A /sys for this network namespace, with only our own cgroups in it.
    local hierarchies
    hierarchies=$(awk '$3 ~ /^cgroup2?$/ {print $2, $3, $4}' /proc/mounts)
    umount -R -l /sys
    mount -t sysfs sysfs /sys
    mount -o remount,bind,ro /sys
    mount -t tmpfs cgroups /sys/fs/cgroup
    while read -r place type options; do
        mkdir -p "$place"
        mount -t "$type" -o "$options" "$type" "$place"
    done <<<"$hierarchies"
    # The six machine-wide sysctls that the kubelet insists on are plain files here.
    for group in kernel vm fs; do mount --bind -o ro /proc/sys/$group /proc/sys/$group; done
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        local file=$STATE/sysctl-${setting##*/}
        echo "${setting#*=}" >"$file"
        mount --bind -o ro "$file" "/proc/sys/${setting%=*}"
    done
    mount --bind "$STATE" "$STATE"
    for folder in var/lib var/log; do mount --bind "$STATE/$folder" /$folder; done
    echo "127.0.0.1 localhost node$N" >"$STATE/hosts"
    mount --bind "$STATE/hosts" /etc/hosts
    mount -o remount,bind,ro /
    mount --make-rshared / # These are new peer groups, so nothing propagates to the machine.
}

# Lays a cable between the two nodes. The second has the first for its gateway.
connect_nodes() {
    local first second
    first=$(K8S_DIR=$JOIN "$SELF" pid) second=$(init_pid)
    nsenter -t "$first" -n sh -ec "ip link add cable up type veth peer name cable netns $second
        ip route add $NODE_IP dev cable src 10.77.0.1; ip route add $PODS via $NODE_IP src 10.77.0.1"
    nsenter -t "$second" -n sh -ec "ip link set cable up
        ip route add 10.77.0.1 dev cable; ip route add default via 10.77.0.1"
}

# PROGRAM.pid holds its id among the node's processes.
start() {
    "$@" >"log/$1.log" 2>&1 &
    echo $! >"$1.pid"
}

boot_control_plane() {
    start etcd --data-dir etcd --unsafe-no-fsync --listen-peer-urls http://127.0.0.1:2380 \
        --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
    start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $NODE_IP --bind-address $ANY \
        --service-cluster-ip-range $SERVICES --tls-cert-file crt --tls-private-key-file key \
        --token-auth-file tokens --authorization-mode RBAC --service-account-key-file key \
        --service-account-signing-key-file key --service-account-issuer https://node \
        --allow-privileged --kubelet-preferred-address-types InternalIP \
        --admission-control-config-file admission.yaml --audit-policy-file audit.yaml --audit-log-path audit.jsonl
    await 90 kubectl get --raw /readyz
    start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
        --root-ca-file crt --service-account-private-key-file key --flex-volume-plugin-dir volume-plugins
    start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
}

boot() {
    export TMPDIR=$STATE/tmp
    start containerd -c containerd.toml
    [ -n "$JOIN" ] || boot_control_plane
    await 30 ctr version
    for image in images/*.tar; do ctr -n k8s.io images import "$image"; done
    await 30 kubectl get --raw /readyz
    start kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip $NODE_IP
    # Without --conntrack-max-per-core 0 it would write the machine-wide nf_conntrack_max.
    start kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode iptables --cluster-cidr $ALL_PODS \
        --bind-address $NODE_IP --conntrack-max-per-core 0 --oom-score-adj 0
    await 90 kubectl wait --for=condition=Ready node/node$N --timeout=1s
    await 60 kubectl get serviceaccount default
}

case ${1:-} in
up)
    [ -d /sys/fs/cgroup/unified ] || { echo "the test cluster needs a host with hybrid cgroups" >&2; exit 1; }
    [ ! -e "$STATE/cgroups" ] || { echo "it is up already; run down first" >&2; exit 1; }
    shift
    mkdir -p "$STATE"/{bin,log,cni,images,tmp,var/lib,var/log}
    [ $# = 0 ] || cp "$@" "$STATE/images/"
    cd "$STATE"
    make_image pause '["sleep", "2147483647"]'
    make_image busybox '["sh"]'
    if [ -n "$JOIN" ]; then
        sed s/127.0.0.1/10.77.0.1/ "$JOIN/kubeconfig" | install -m 600 /dev/stdin kubeconfig
    else
        write_control_plane_configs
    fi
    write_node_configs
    make_cgroups
    (
        join_cgroups .
        echo $BASHPID >unshare.pid
        exec setsid unshare --cgroup bash "$SELF" _enter
    ) </dev/null >log/init.log 2>&1 &
    [ -z "$JOIN" ] || { await 30 init_pid && connect_nodes; }
    await 180 sh -c "test -e ready || ! kill -0 $!"
    [ -e ready ] || { tail -n 20 log/*.log >&2; exit 1; }
    ;;
_enter)
    join_cgroups sys
    exec unshare --net --mount --pid --uts --ipc --kill-child --mount-proc --propagation private bash "$SELF" _init
    ;;
_init)
    [ $$ = 1 ]
    seal
    cd "$STATE"
    boot
    touch ready
    sleep 3600 # When process 1 ends, so does all else in there.
    ;;
pid) init_pid ;;
run)
    shift
    pid=$(init_pid)
    join_cgroups sys
    exec nsenter -t "$pid" -n -m -p -u -i -C "$@"
    ;;
down)
    if pid=$(init_pid); then
        kill -KILL "$pid"
        await 30 test ! -e "/proc/$pid"
    fi
    [ -e "$STATE/cgroups" ] || exit 0
    while read -r cgroup; do
        [ ! -d "$cgroup" ] || await 20 find "$cgroup" -depth -type d -exec rmdir {} +
    done <"$STATE/cgroups"
    rm "$STATE/cgroups"
    ;;
*)
    sed -n 2,12p "$SELF"
    exit 2
    ;;
esac
