# For `trimtab run`, from the repository's root. On a cluster, add an image that has the script and
# transformers, GPUs, and a shared volume for both paths.
# Each node is one replica of two tensor-parallel workers, and mirrors the other's snapshots.
apiVersion: trimtab.dev/v1alpha1
kind: TrainingJob
metadata: {name: llama}
spec:
  nodes: 2
  minNodes: 1
  processesPerNode: 2
  checkpoint: {path: runs/llama/checkpoints, keep: 1}
  template:
    spec:
      containers:
      - name: trainer
        command: [python, examples/llama.py, --out, runs/llama/model]
