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

_OUT_OF_MEMORY = "out of memory. Use fewer points, or raise the limit on memory."


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    options = Namespace()
    try:
        options = parse(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            importlib.import_module(f".commands.{options.command}", __package__).run(options)
    except (ValueError, TypeError, MemoryError) as error:
        _complain("error", _with_flags(error, options))
        return 2
    except RuntimeError as error:  # how torch reports it, for a request that no check foresaw
        if "can't allocate memory" not in str(error):
            raise
        _complain("error", _OUT_OF_MEMORY)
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
    if isinstance(message, Message):
        return message.spelled(spell)
    return str(error) if isinstance(error, ValueError | TypeError) else _OUT_OF_MEMORY


def _complain(kind: str, message: object) -> None:
    print(f"eluder: {kind}: {printable(str(message))}", file=sys.stderr)
