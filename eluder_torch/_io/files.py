"""Write files whole or not at all. It loads no torch."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path


def write_whole(files: Mapping[str, Callable[[Path], object]], folder: Path) -> None:
    """Nothing in `folder`, which must exist, is replaced until every file has been written."""
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as scratch:
        for name, write in files.items():
            write(Path(scratch, name))
        for name in files:
            os.replace(Path(scratch, name), folder / name)
