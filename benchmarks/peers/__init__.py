"""The workloads as a user of each other library would write them.

A function takes a workload's tensors, moves them into its library, and returns what is to be timed:
a function of no arguments that waits for its result. Each module imports its library, so a peer
that is not installed shows as an ``ImportError``.
"""
