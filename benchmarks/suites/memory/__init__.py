"""What fits on one GPU, and whether the planner foresees it."""
