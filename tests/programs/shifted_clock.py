"""shifted_clock.py FILE ARGUMENTS...  `rankmem`, with a wall clock that is off by the seconds that FILE holds."""

import sys
import time
from pathlib import Path

shift, true_time = Path(sys.argv.pop(1)), time.time
time.time = lambda: true_time() + float(shift.read_text())

from rankmem_cli.main import main  # noqa: E402

main()
