"""End-to-end tests, on a real cluster. Run them with e2e/run.sh."""
