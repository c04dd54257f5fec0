"""Which GPUs and links are bad, from statistics over the last few minutes."""
