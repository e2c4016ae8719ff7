"""Dims, tensors, live lanes and the one dispatch point."""
