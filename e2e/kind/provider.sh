# shellcheck shell=bash
# The cluster as kind makes it. The control-plane node is the system node.

CLUSTER=trimtab-e2e
PATH=$PATH:$BIN # for jq

kind() { "$BIN/kind" "$@" --name $CLUSTER; }

provider_install() {
  conda_install kubernetes-kind=0.31.0 kubernetes-client="$K8S_VERSION" kubernetes-helm jq
}

# The base has the virtual environment's version of Python, whose packages training pods mount.
provider_build() {
  local name=$1 context=$2 version; shift 2
  version=$("$PYTHON" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  quietly docker build --tag "localhost/$name:e2e" --build-arg "BASE=python:$version-slim" "$@" "$context"
}

provider_load() { quietly kind load docker-image "localhost/$1:e2e"; }
provider_nodes() { kind get nodes; }
provider_running() { docker exec $CLUSTER-control-plane true 2>/dev/null; }
provider_run() { "$@"; }
provider_on() { docker exec "$@"; }
provider_kill() { quietly docker kill "$1"; }
provider_start() { quietly docker start "$1"; }
provider_down() { quietly kind delete cluster --kubeconfig "$STATE/kubeconfig"; }

provider_prometheus() {
  docker inspect --format 'http://{{.NetworkSettings.Networks.kind.IPAddress}}:9090' $CLUSTER-control-plane
}

provider_up() {
  local node
  sed "s|@WORK@|$WORK|g" "$E2E/kind/cluster.yaml" |
    kind create cluster --config - --image "kindest/node:v$K8S_VERSION" --kubeconfig "$STATE/kubeconfig"
  # Made here, or the kubelet would make them as root and the tests could not write there.
  for node in $(provider_nodes); do mkdir "$STATE/exporters/$node"; done
  # Names must still resolve when a test has killed a node.
  kube patch deployment coredns --namespace kube-system \
    --patch '{"spec": {"template": {"spec": {"nodeSelector": {"e2e.trimtab.dev/role": "system"}}}}}'
  sed "s|@WORK@|$WORK|g" "$E2E/kind/monitoring.yaml" | kube apply --filename -
  kube create configmap prometheus --namespace monitoring --from-literal "prometheus.yml=$(prometheus_config "")"
  kube rollout status --namespace monitoring --timeout 5m deployment/prometheus daemonset/exporter
}
