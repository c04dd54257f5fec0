# For `trimtab run`, from the repository's root. On a cluster, add an image that has the script and
# transformers, GPUs, and a shared volume for both paths.
apiVersion: trimtab.dev/v1alpha1
kind: TrainingJob
metadata: {name: smollm2}
spec:
  nodes: 2
  minNodes: 1
  checkpoint: {path: runs/smollm2/checkpoints, keep: 1}
  template:
    spec:
      containers:
      - name: trainer
        command: [python, examples/finetune_smollm2.py, --out, runs/smollm2/model]
