"""Write files whole or not at all. A replaced file keeps its links, mode and owner."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

Writer = Callable[[Path], object]


def write_whole(files: Mapping[str, Writer], folder: Path) -> None:
    """Nothing in `folder`, which must exist, is replaced until every file has been written."""
    with ExitStack() as stack:
        staged = {name: stack.enter_context(_staged(folder / name, files[name])) for name in files}
        for name in files:
            require_replaceable(folder / name)
        for name, new in staged.items():
            _put(new, (folder / name).resolve())


def write_if_unchanged(path: Path, seen: str | None, write: Writer) -> None:
    """Replace a file that other programs save too, if its fingerprint is still `seen`."""
    _require_unchanged(path, seen)
    with _staged(path, write) as new:
        old, longer = path.read_bytes() if seen else None, new.read_bytes()
        _require_unchanged(path, seen)
        if old is None or not longer.startswith(old):
            _put(new, path.resolve())
            return
        try:  # a true append also keeps a line that another program adds at this very moment
            with path.open("ab") as stream:
                stream.write(longer[len(old) :])
        except OSError:
            os.truncate(path, len(old))
            raise


def fingerprint(path: Path) -> str | None:
    """The SHA-256 of a file, or None if there is no such file."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


@contextmanager
def locked(path: Path, on_wait: Callable[[], object]) -> Iterator[None]:
    """Wait for every other process that is in this block for the same file."""
    import filelock

    real = path.resolve()
    marker = real.with_name(f".{real.name}.eluder-lock")
    lock = filelock.FileLock(marker, mode=0o666)  # others who share the folder must open it too
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        on_wait()
        lock.acquire()
    try:
        yield
    finally:
        # While it is held: filelock starts over if the file that it has locked is deleted.
        with suppress(OSError):
            marker.unlink()
        lock.release()


def require_replaceable(path: Path) -> None:
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise ValueError(f"{path} is read-only, or is not a plain file. Write to another place.")
    for own in (path, path.resolve()):
        for name in (f"~${own.name}", f".~lock.{own.name}#"):  # Excel's, and LibreOffice's
            if os.path.lexists(marker := own.parent / name):
                raise ValueError(
                    f"{path} is open in a spreadsheet program, whose next save would undo this "
                    f"one. Save and close it, and run this again. If it is not open, delete "
                    f"{marker}."
                )


def _require_unchanged(path: Path, seen: str | None) -> None:
    require_replaceable(path)
    if fingerprint(path) != seen:
        raise ValueError(
            f"{path} was saved by another program while this command ran, and was left as that "
            "program saved it. Run this again."
        )


@contextmanager
def _staged(path: Path, write: Writer) -> Iterator[Path]:
    """The new file, on the disk of the file that `path` leads to, in a folder of its own."""
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.resolve().parent) as scratch:
        write(new := Path(scratch, path.name))
        with new.open("r+b") as stream:
            os.fsync(stream.fileno())  # or a power cut could leave an empty file under the old name
        yield new


def _put(new: Path, target: Path) -> None:
    if not target.exists() or _took_identity(new, target):
        os.replace(new, target)
        return
    old = Path(shutil.copyfile(target, new.with_name(f"old-{new.name}")))
    try:
        _overwrite(target, new)
    except BaseException:
        _overwrite(target, old)
        raise


def _took_identity(new: Path, target: Path) -> bool:
    """Whether `new` can be renamed to `target` with only the contents changing."""
    own, old = new.stat(), target.stat()
    if old.st_nlink > 1:
        return False
    try:
        if (own.st_uid, own.st_gid) != (old.st_uid, old.st_gid):
            os.chown(new, old.st_uid, old.st_gid)
        shutil.copystat(target, new)  # the mode, and extended attributes such as access lists
        os.utime(new)
    except OSError:
        return False
    return True


def _overwrite(target: Path, source: Path) -> None:
    """The old length is given up last, so that on a full disk the old bytes still fit."""
    with source.open("rb") as contents, target.open("r+b") as stream:
        shutil.copyfileobj(contents, stream)
        stream.truncate()
