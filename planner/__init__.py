"""How a job is laid over a cluster. Pure functions only."""
