"""Data loading whose position is a function of the step, whatever the shape of the job."""
