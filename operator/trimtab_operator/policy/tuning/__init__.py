"""Find what a job waits for, try what should help, and keep only what did.

`measured` is what the pods report. From it `diagnosis` names the bottleneck, and gives `advice` and
`micro_batch_advice`. The `tuner` picks one of the `proposals`, runs it by `trials`, and keeps it or
not by `verdicts`. `mishaps` undoes a setting that broke a worker, and `recutting` a size of
micro-batches that nobody allows.
"""
