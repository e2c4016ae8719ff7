"""Cuts a graph into fused kernels and library calls."""
