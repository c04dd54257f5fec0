# A small GPT in the Elastic loop, on two CPU pods. The script comes with the injected agent, so any
# image with torch will do. For an unchanged DDP script, see trimtab.examples.gpt_ddp.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: gpt-checkpoints}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: trimtab.dev/v1alpha1
kind: TrainingJob
metadata: {name: gpt}
spec:
  nodes: 2
  minNodes: 1
  spares: 1
  checkpoint: {path: /checkpoints/gpt}
  template:
    spec:
      containers:
      - name: trainer
        image: pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime
        command: [python, -m, trimtab.examples.gpt_elastic, --out, /checkpoints/gpt.pt, --steps, "3000"]
        env:
        - {name: OMP_NUM_THREADS, value: "1"}
        resources:
          requests: {cpu: 1, memory: 1Gi}
        volumeMounts:
        - {name: checkpoints, mountPath: /checkpoints}
      volumes:
      - name: checkpoints
        persistentVolumeClaim: {claimName: gpt-checkpoints}
