"""Just enough of torch for the probe to take a process for a rank, in any Python and at no cost.

It has no allocator to read, as under a pluggable one.
"""

from types import SimpleNamespace

__version__ = "2.14.1"
cuda = SimpleNamespace(is_initialized=lambda: True)
_C = SimpleNamespace()
