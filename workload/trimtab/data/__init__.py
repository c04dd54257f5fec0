"""Data loading in which a step's samples depend on its position alone, not on the job's size.

Every training loop reads its dataset through `loader.Loader`.

- `loader`: any rank's micro-batches of any step.
- `sampler`: the order of samples, the seeds, and how a step is divided.
- `cursor`: the position in that order, which checkpoints store.
- `generators`: seed and restore the global random number generators.
- `fetch`: read and collate one micro-batch, and checksum a dataset.
- `batches`, `device`: inspect a collated batch, and move it to the GPU.
- `resources`: the CPUs and memory that the pod has free.
- `streams`: data that can only be read in order, and the positions in it.
- `workers`: the loader's worker processes.
- `mutation`: detect that a worker's copy of the dataset has gone stale.
- `tokens`: `trimtab.TokenDataset` and its cache on local disk.
"""
