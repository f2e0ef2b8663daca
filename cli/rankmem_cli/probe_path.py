"""The folder that gives any Python the probe."""

import os
from pathlib import Path

_INSTALLED = Path("/opt/rankmem")  # by deploy/install


def probe_folder() -> Path:
    package = Path(__file__).resolve().parent
    if package.is_relative_to((_INSTALLED / "releases").resolve()):
        return _INSTALLED / "probe"  # an upgrade deletes the release, and keeps this
    packed = package / "probe_dir"  # a wheel carries a copy; a checkout has the original
    return packed if packed.is_dir() else package.parents[1] / "probe"


def python_path_with_probe() -> str:
    return os.pathsep.join(filter(None, (str(probe_folder()), os.environ.get("PYTHONPATH"))))
