# provider.sh fills in @WORK@, the tests' work directory.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
- role: control-plane
  labels: {e2e.trimtab.dev/role: system}
  extraMounts: &mounts
  - {hostPath: "@WORK@", containerPath: "@WORK@"}
- &gpu-node
  role: worker
  labels: {e2e.trimtab.dev/role: gpu}
  extraMounts: *mounts
- *gpu-node
- *gpu-node
- *gpu-node
