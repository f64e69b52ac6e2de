"""Run a command, and turn bad input into one line of advice. Importing this loads no torch."""

import importlib
import io
import sys
import warnings
from collections.abc import Sequence

from .._io.drawing import printable
from .options import parse


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    options = parse(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            importlib.import_module(f".commands.{options.command}", __package__).run(options)
    except (ValueError, TypeError, MemoryError) as error:
        _complain("error", str(error) or "out of memory. Use fewer points.")
        return 2
    except BrokenPipeError:  # the reader, such as head, has seen enough
        return 141
    except OSError as error:
        _complain("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 2
    except KeyboardInterrupt as error:
        _complain("interrupted", str(error) or "stopped before finishing")
        return 130
    return 0


def _complain(kind: str, message: object) -> None:
    # The library's advice names arguments; here they are flags.
    text = str(message).replace("replace=True", "--replace").replace("min_spacing", "--min-spacing")
    text = text.replace("memory_limit", "--memory-limit")
    print(f"eluder: {kind}: {printable(text)}", file=sys.stderr)
