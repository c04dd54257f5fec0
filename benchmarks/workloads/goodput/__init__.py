"""One training job under FSDP2, written for each system whose goodput is measured.

- `task`: the model, and what a rank tells the benchmark.
- `storage`: slow storage, simulated.
- `managed`, `peer_torchrun`, `peer_torchft`: the systems' scripts. Each takes the run's folder.
"""
