# shellcheck shell=bash
# The daemons of a node. Runs inside it, in $STATE/NODE.

run_node() {
  run_containerd "$1"
  run_exporter "$1"
  wait_for 90 "the API server" api_ready
  run_kubelet "$1"
  run_kube_proxy "$1"
}

run_containerd() {
  # Point-to-point links and static routes: pods reach each other without NAT.
  mkdir -p cni
  cat >cni/10-lab.conflist <<JSON
{"cniVersion": "0.4.0", "name": "lab", "plugins": [{"type": "ptp", "ipMasq": false,
  "ipam": {"type": "host-local", "dataDir": "/run/cni-ipam", "subnet": "$(node_pods "$1")",
           "routes": [{"dst": "0.0.0.0/0"}]}}]}
JSON
  cat >containerd.toml <<TOML
version = 2
[plugins."io.containerd.internal.v1.opt"]
  path = "/run/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:e2e"
  restrict_oom_score_adj = true # lowering a score takes CAP_SYS_RESOURCE
  disable_apparmor = true
  cni = {bin_dir = "/usr/lib/cni", conf_dir = "$PWD/cni"}
TOML
  # Any pull, from any registry, goes to a closed loopback port and fails at once.
  HTTP_PROXY=http://127.0.0.1:1 HTTPS_PROXY=http://127.0.0.1:1 daemon containerd --config containerd.toml
  wait_for 30 containerd ctr version
  import_image pause
  touch can-run-pods
}

run_exporter() {
  mkdir -p "$STATE/exporters/$1"
  daemon prometheus-node-exporter --web.listen-address "$(node_ip "$1"):9100" \
    --collector.disable-defaults --collector.{cpu,meminfo,loadavg,netdev,netclass,netstat,sockstat,uname} \
    --collector.textfile --collector.textfile.directory "$STATE/exporters/$1"
}

run_kubelet() {
  local role=(--node-labels e2e.trimtab.dev/role=gpu)
  [ "$1" != system ] || role=(
    --node-labels e2e.trimtab.dev/role=system
    --register-with-taints node-role.kubernetes.io/control-plane:NoSchedule
  )
  cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $PKI/ca.crt}}
tlsCertFile: $PKI/$1.crt
tlsPrivateKeyFile: $PKI/$1.key
clusterDNS: [$CP_IP]
clusterDomain: cluster.local
resolvConf: ""
# No systemd and no kubepods tree. Memory limits still hold.
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
# The kernel and the disk are the machine's: change nothing, and do not judge them.
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
makeIPTablesUtilChains: false
volumePluginDir: /run/flex
evictionHard: {memory.available: 100Mi}
# A collected image could not be pulled again.
imageGCHighThresholdPercent: 100
YAML
  daemon kubelet --config kubelet.yaml --kubeconfig "$PKI/$1.conf" --node-ip "$(node_ip "$1")" "${role[@]}"
}

run_kube_proxy() {
  cat >kube-proxy.yaml <<YAML
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: $PKI/kube-proxy.conf}
mode: nftables
bindAddress: $(node_ip "$1")
clusterCIDR: $POD_RANGE
oomScoreAdj: 0
# Zeros leave the machine's conntrack settings alone.
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
YAML
  daemon kube-proxy --config kube-proxy.yaml
}
