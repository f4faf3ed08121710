"""From the names in a job to files, and an account of their rows."""
