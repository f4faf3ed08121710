"""The optimizers, their state sharded over replicas or offloaded, and the loss scale."""
