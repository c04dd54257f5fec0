"""The privileged daemon that changes the power limits of one node's GPUs."""
