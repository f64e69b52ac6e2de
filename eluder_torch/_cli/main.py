"""Run a command, and turn bad input into one line of advice. Importing this loads no torch."""

import importlib
import io
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence

from .._io.drawing import printable
from .._util.errors import Message
from .options import as_flag, parse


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
        _complain("error", _with_flags(error, options) or "out of memory. Use fewer points.")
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


def _with_flags(error: Exception, options: Namespace) -> str:
    def spell(name: str, value: str) -> str | None:
        flag = as_flag(name)
        words = {"": flag, "True": flag, "False": f"no {flag}"}.get(value, f"{flag} {value}")
        return words if name in options else None  # a config names arguments as Python does

    message = error.args[0] if error.args else None
    return message.spelled(spell) if isinstance(message, Message) else str(error)


def _complain(kind: str, message: object) -> None:
    print(f"eluder: {kind}: {printable(str(message))}", file=sys.stderr)
