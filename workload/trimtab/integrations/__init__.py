"""The Managed level for frameworks that own the training loop."""
