"""The loop that watches a job, and all that acts on it: warning, reporting and ending."""
