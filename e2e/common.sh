# shellcheck shell=bash
# The life of the test cluster, whichever provider makes it. A provider defines:
#
#   provider_install                  install the programs that it needs
#   provider_build NAME DIR [ARG...]  build localhost/NAME:e2e from DIR/Dockerfile
#   provider_load NAME                put that image on every node
#   provider_up, provider_down        start and stop one system node and four GPU nodes
#   provider_running                  succeed if the cluster is up
#   provider_nodes                    print the nodes' names
#   provider_prometheus               print a URL that pods and tests can both reach
#   provider_run CMD...               run CMD where $STATE/kubeconfig works
#   provider_on NODE CMD...           run CMD inside a node
#   provider_kill, provider_start     cut a NODE's power; boot it again
#
# Nodes carry the label e2e.trimtab.dev/role, see $WORK at its own path, and export the series
# in $STATE/exporters/NODE/*.prom. The system node has the control plane's taint.

# shellcheck source=e2e/base.sh
source "$(dirname "${BASH_SOURCE[0]}")/base.sh"

GPUS_PER_NODE=8
LAST_RELEASE=e06923a

detect_provider() { if docker info >/dev/null 2>&1; then echo kind; else echo lab; fi; }

PROVIDER=${TRIMTAB_E2E_PROVIDER:-$(detect_provider)}
[[ $PROVIDER =~ ^(kind|lab)$ ]] || die "TRIMTAB_E2E_PROVIDER must be kind or lab, not $PROVIDER"
# shellcheck source=/dev/null
source "$E2E/$PROVIDER/provider.sh"

in_cluster() {
  provider_run env PATH="$BIN:$PATH" KUBECONFIG="$STATE/kubeconfig" KUBECACHEDIR="$STATE/cache" \
    TRIMTAB_E2E_DIR="$WORK" TRIMTAB_E2E_PROVIDER="$PROVIDER" \
    TRIMTAB_E2E_PROMETHEUS="$(provider_prometheus)" "$@"
}

kube() { provider_run "$BIN/kubectl" --kubeconfig "$STATE/kubeconfig" --cache-dir "$STATE/cache" "$@"; }

# The lock is descriptor 9. Whatever may outlive the script must be started with 9>&-.
lock_work_directory() {
  mkdir -p "$WORK"
  exec 9>"$WORK/lock"
  flock --nonblock 9 || die "another run is using $WORK: wait, or set TRIMTAB_E2E_DIR"
}

build_images() {
  "$PYTHON" "$E2E/trainer/packages.py" "$WORK/trainer"
  # With the caller's own id, the tests can delete what training pods write.
  provider_build trainer "$E2E/trainer" --build-arg "UID=$((UID ? UID : 1000))"
  provider_build trimtab "$ROOT"
  say "images built"
}

# Its sources stay in $WORK/released, for the chart.
build_release() {
  git -C "$ROOT" cat-file -e $LAST_RELEASE || die "this clone lacks $LAST_RELEASE: git fetch --unshallow"
  rm -rf "$WORK/released"
  mkdir "$WORK/released"
  git -C "$ROOT" archive $LAST_RELEASE | tar --extract --directory "$WORK/released"
  provider_build trimtab-released "$WORK/released"
}

load_images() {
  provider_load trainer
  provider_load trimtab
  say "images loaded"
}

# Succeeds once the node takes pods. There is no device plugin: the scheduler and the kubelet
# count a resource that is only written in the node's status just the same.
prepare_node() {
  local node gpus="{\"nvidia.com/gpu\": \"$GPUS_PER_NODE\"}"
  node=$(kube get node "$1" -o json) || return
  jq -e '(.status.conditions | any(.type == "Ready" and .status == "True")) and
    (.spec.taints // [] | all(.key | test("/(not-ready|unreachable)$") | not))' <<<"$node" || return
  jq -e '.metadata.labels["e2e.trimtab.dev/role"] == "system"' <<<"$node" ||
    kube patch node "$1" --subresource status --type merge \
      --patch "{\"status\": {\"capacity\": $gpus, \"allocatable\": $gpus}}"
}

start_cluster() {
  local node
  [ -x "$PYTHON" ] || die "there is no $PYTHON: run make setup"
  provider_install
  provider_down # whatever a run that was killed outright left behind
  build_images
  rm -rf "$STATE"
  mkdir -p "$STATE"/{exporters,shared}
  provider_up 9>&-
  load_images
  for node in $(provider_nodes); do wait_for 120 "$node to be Ready" prepare_node "$node"; done
  wait_for 60 "the controllers" kube get serviceaccount default
  say "cluster ready ($PROVIDER)"
}

# For an EXIT trap. A signal sent to this script alone leaves its children running, so end them
# first; and let no second Ctrl-C stop the clean-up half-way.
abandon_cluster() {
  trap '' INT TERM HUP
  end_descendants $$
  provider_down
}

end_descendants() {
  local child
  for child in $(pgrep --parent "$1"); do
    end_descendants "$child"
    kill "$child" 2>/dev/null || true
  done
}
