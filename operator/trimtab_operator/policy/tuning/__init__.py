"""Find what a job waits for, try what should help, and keep only what did."""
