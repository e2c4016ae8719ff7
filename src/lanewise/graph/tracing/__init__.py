"""Runs a function on tensors without values, and records what it does as a graph."""

from lanewise.graph.tracing.recording import Arguments, Recording, record

__all__ = ["Arguments", "Recording", "record"]
