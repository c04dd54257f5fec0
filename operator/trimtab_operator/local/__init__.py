"""The edge that runs a job as processes on this machine."""
