#!/bin/bash
# The test cluster, by hand. The tests reach the provider through this script too.
set -euo pipefail
# shellcheck source=e2e/common.sh
source "$(dirname "$0")/common.sh"

usage() {
  cat >&2 <<'TEXT'
usage: e2e/cluster.sh VERB
  prepare                 install the programs and build all images, and start nothing
  up                      start a cluster that run.sh uses and leaves running
  down                    stop it; logs stay until the next start
  reload                  rebuild the image, load it and restart the operator
  load-release            build and load the last release's image, for the test of an upgrade
  run CMD...              run CMD where the cluster can be reached, with kubectl and helm on PATH
  on NODE CMD...          run CMD inside a node
  kill|start NODE         cut a node's power / boot it again and wait until it is Ready
lab only:
  freeze|thaw NODE        suspend / resume all of a node's processes
  throttle NODE PCT|off   cap a node at PCT % of one core
  loss NODE PCT|off       drop PCT % of a node's packets, each way
  rxdrop NODE PCT|off     make a node's eth0 drop, and count, PCT % of what arrives
  slow NODE RATE|off      cap a node's link, each way (RATE as for tc: 10mbit)
  partition NODE HOST...|off
                          cut a node off from other nodes, or from cp, the control plane
  outage DAEMON [off]     kill kube-apiserver or prometheus / let it start again
TEXT
  exit 2
}

need_cluster() { provider_running || die "no cluster is up: run e2e/cluster.sh up"; }
need_node() { need_cluster; provider_nodes | grep -Fx -- "${1:-}" >/dev/null || die "no such node: ${1:-}"; }

up() {
  lock_work_directory
  if provider_running; then die "a cluster is already up"; fi
  trap abandon_cluster EXIT
  start_cluster
  touch "$STATE/keep"
  trap - EXIT
}

reload() {
  build_images
  load_images
  local operator=(--namespace trimtab-system deployment --selector app.kubernetes.io/name=trimtab)
  kube rollout restart "${operator[@]}"
  kube rollout status "${operator[@]}" --timeout 2m
}

heartbeat() { kube get lease "$1" --namespace kube-node-lease -o 'jsonpath={.spec.renewTime}'; }
heartbeat_since() { [[ $(heartbeat "$1") > $2 ]]; }

# A node that was away briefly still shows as Ready, so only a new heartbeat proves it is back.
start() {
  local last; last=$(heartbeat "$1")
  provider_start "$1"
  wait_for 90 "a heartbeat from $1" heartbeat_since "$1" "$last"
  wait_for 90 "$1 to be Ready" prepare_node "$1"
  # The API server's first request goes down its old connection, and fails. Let it be this one.
  wait_for 30 "the kubelet of $1" kube get --raw "/api/v1/nodes/$1/proxy/healthz"
}

(($#)) || usage
verb=$1; shift
case $verb in
  prepare) lock_work_directory; provider_install; build_images; build_release ;;
  up) up ;;
  down) provider_down ;;
  reload) need_cluster; reload ;;
  load-release) need_cluster; build_release; provider_load trimtab-released ;;
  run) need_cluster; in_cluster "$@" ;;
  on) need_node "$@"; provider_on "$@" ;;
  kill) need_node "$@"; provider_kill "$1" ;;
  start) need_node "$@"; start "$1" ;;
  freeze | thaw | throttle | loss | rxdrop | slow | partition | outage)
    declare -F "fault_$verb" >/dev/null || die "the $PROVIDER provider has no $verb"
    if [ "$verb" = outage ]; then need_cluster; else need_node "$@"; fi
    "fault_$verb" "$@" ;;
  *) usage ;;
esac
