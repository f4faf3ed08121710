"""What the benchmarks share: jobs, nodes, and ways to run and time them."""
