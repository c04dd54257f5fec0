"""The launcher: the agent's child process that takes torchrun's place, and forks the workers.

It builds on `worker`, whose `runner` its forks go on to run, and never imports the agent.

- `launcher`: the main loop, which starts workers and reports their exits
- `forkserver`: imports torch once, so that forked workers start warm
- `preloader`: keeps a `template` ready, a fork that has also imported what the workers did
- `imports`, `replay`: the record of a worker's imports; writes it, and serves the template's
- `trial`, `observe`: find out which imports are safe to make ahead of time
- `preloaded`: hides such an import until the script makes it
- `logs`: copies each worker's output, marked with its rank
- `store`: hosts the rendezvous store
"""
