"""A worker's side of the line to its agent, for scripts that use Trimtab's loops."""
