"""Just enough of torch for the probe to take a process for a rank, in any Python and at no cost.

It has no allocator to read, as under a pluggable one.
"""

from types import SimpleNamespace

cuda = SimpleNamespace(is_initialized=lambda: True)
_C = SimpleNamespace()
