"""Checkpoints in torch.distributed.checkpoint's format, written in the background."""
