"""What rankmem costs. Run `python -m benchmarks` from the checkout's root."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

sys.path.insert(0, str(ROOT / "tests"))  # the benchmarks stand on the tests' harness
