"""What the planner is given and what it gives: the workload, the cluster, constraints and the plan."""
