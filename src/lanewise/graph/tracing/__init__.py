"""Runs a function on tensors without values, and records what it does as a graph."""

from lanewise.graph.tracing.arguments import Arguments
from lanewise.graph.tracing.recording import Recording, record

__all__ = ["Arguments", "Recording", "record"]
