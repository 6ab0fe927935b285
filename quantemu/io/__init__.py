"""Reading and writing files: text, arrays, stored records, and writes that leave all or nothing."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def with_home(path: StrPath) -> Path:
    """Expand a leading ~ as a shell does. `Path.expanduser` would raise for a name such as ~old.npy."""
    return Path(os.path.expanduser(path))
