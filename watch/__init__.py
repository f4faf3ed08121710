"""The small process beside each rank that finds faults and ends the job. It uses only the standard library."""
