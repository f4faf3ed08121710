"""Expert parallelism: the ranks of a TP group hold whole experts, and each has all of a micro-batch's tokens."""
