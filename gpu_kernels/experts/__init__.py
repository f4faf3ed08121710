"""The kernels of a mixture of experts. None tells the host a size, so a layer never waits for the GPU."""
