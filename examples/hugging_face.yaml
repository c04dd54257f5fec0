# For `trimtab run`, from the repository's root. On a cluster, add an image that has the script,
# transformers and accelerate, GPUs, and a shared volume for the path.
apiVersion: trimtab.dev/v1alpha1
kind: TrainingJob
metadata: {name: trainer}
spec:
  nodes: 2
  minNodes: 1
  checkpoint: {path: runs/trainer/model, keep: 1}
  template:
    spec:
      containers:
      - name: trainer
        command: [python, examples/hugging_face.py, --out, runs/trainer/model]
