"""A checksum of the library's source. Only traced code imports it, since it reads every file.

The compiler's cache on disk knows an operator's arguments, but not the code behind it. With this
among them, what it compiled for another version of the library is never used.
"""

import zlib
from pathlib import Path

_FILES = sorted(Path(__file__).parents[1].rglob("[!.]*.py"))
REVISION = zlib.crc32(b"".join(map(Path.read_bytes, _FILES)))
