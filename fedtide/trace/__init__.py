"""Availability traces: who was online when. docs/reference/input-files.md describes the two forms of file."""

from fedtide.trace.reading import read_trace, trace_clients
from fedtide.trace.timeline import Trace
from fedtide.trace.writing import write_trace

__all__ = ["Trace", "read_trace", "trace_clients", "write_trace"]
