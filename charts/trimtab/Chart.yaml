apiVersion: v2
name: trimtab
description: Keeps PyTorch training jobs at full speed through bad GPUs, nodes and links
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [pytorch, training, gpu, operator]
