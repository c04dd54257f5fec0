# shellcheck shell=bash disable=SC2034
# The lab's hosts and their addresses. "cp" runs the control plane and owns the bridge; it is
# not a Kubernetes node. Nothing links the bridge to the machine's own network.

NODES=(system node1 node2 node3 node4)
PKI=$STATE/pki
CP_IP=10.77.0.1
POD_RANGE=10.244.0.0/16
SERVICE_RANGE=10.96.0.0/24
API_SERVICE_IP=10.96.0.1

node_index() { if [ "$1" = system ]; then echo 0; else echo "${1#node}"; fi; }
node_ip() { echo "10.77.0.$((10 + $(node_index "$1")))"; }
node_pods() { echo "10.244.$(node_index "$1").0/24"; }
