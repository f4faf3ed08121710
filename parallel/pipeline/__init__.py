"""Pipeline parallelism: a schedule is data, which the executor runs and the simulator prices."""
