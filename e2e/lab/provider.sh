# shellcheck shell=bash source-path=SCRIPTDIR/..
# The lab: a real multi-node Kubernetes cluster on one Linux machine, with no container engine
# and no image registry. Each host is a set of namespaces. Needs root, Debian 12 and cgroup v1.

source "$E2E/lab/layout.sh"
source "$E2E/lab/install.sh"
source "$E2E/lab/images.sh"
source "$E2E/lab/hosts.sh"
source "$E2E/lab/pki.sh"
source "$E2E/lab/faults.sh"

provider_nodes() { printf '%s\n' "${NODES[@]}"; }
provider_prometheus() { echo "http://$CP_IP:9090"; }
provider_running() { [ -e "$STATE/cgroups" ] && host_init cp >/dev/null 2>&1; }
provider_on() { in_host "$@"; }
provider_run() { in_net cp env --unset={http,https,all}_proxy --unset={HTTP,HTTPS,ALL}_PROXY "$@"; }

provider_up() {
  local node
  echo "nameserver $CP_IP" >"$STATE/resolv.conf"
  make_pki
  cp "$PKI/admin.conf" "$STATE/kubeconfig"
  make_lab_cgroups
  boot_host cp
  in_net cp ip -batch - <<TEXT
link add br0 address 02:77:00:00:00:ff type bridge
address add $CP_IP/24 dev br0
link set br0 up
TEXT
  touch "$STATE/cp/wired"
  for node in "${NODES[@]}"; do provider_start "$node"; done
  # Tests reach Services through the kube-proxy of the one node that they never kill.
  in_net cp ip route add "$SERVICE_RANGE" via "$(node_ip system)"
  for node in "${NODES[@]}"; do
    wait_for 60 "containerd on $node" test -e "$STATE/$node/can-run-pods"
  done
}

provider_down() {
  [ -e "$STATE/cgroups" ] || return 0
  local dir
  on_every_node halt_host
  halt_host cp
  while read -r _ dir; do remove_cgroup "$dir"; done <"$STATE/cgroups"
  rm "$STATE/cgroups"
  on_every_node remove_disk
  say "cluster down"
}

remove_disk() { rm -rf "${STATE:?}/$1/var/lib"; }

provider_start() {
  local node=$1 other
  host_gone "$node" || die "$node is already running"
  boot_host "$node"
  # The same MAC at every boot, so that peers' neighbour caches stay right.
  in_net cp ip -batch - <<TEXT
link add $node type veth peer name eth0 netns $(host_init "$node") address 02:77:00:00:00:0$(node_index "$node")
link set $node master br0 up
route replace $(node_pods "$node") via $(node_ip "$node")
TEXT
  { # No default route: nothing here has anywhere else to go.
    echo "address add $(node_ip "$node")/24 dev eth0"
    echo "link set eth0 up"
    echo "route add $SERVICE_RANGE dev eth0"
    for other in "${NODES[@]}"; do
      [ "$other" = "$node" ] || echo "route add $(node_pods "$other") via $(node_ip "$other")"
    done
  } | in_net "$node" ip -batch -
  touch "$STATE/$node/wired"
}

provider_kill() {
  in_net cp ip link del "$1" # first, so that peers get no FIN or RST
  halt_host "$1"
}
