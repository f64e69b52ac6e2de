"""Get the raw cells out of a file. Nothing is unpickled, and sizes are checked first."""

import codecs
import csv
import io
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .cells import Cell, is_stored_number, looks_numeric, text_of

MOST_TEXT_BYTES = 50 * 10**6
MOST_WORKBOOK_BYTES = 200 * 10**6  # unzipped
MOST_ARRAY_BYTES = 2 * 10**9
_MOST_WORKBOOK_CELLS = 10**7
_DELIMITERS = ("\t", ";", "|", " ", ",")  # the comma is last, since it may be a decimal mark
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class ReadOptions:
    """Each is worked out from the file unless it is given."""

    sheet: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | None = None  # the row of names, from 1; 0 for none


@dataclass
class Grid:
    """Rows of cells with their numbers in the file. `delimiter` is None for a workbook."""

    rows: list[tuple[int, list[Cell]]]
    delimiter: str | None
    notes: list[str] = field(default_factory=list)


def _require_size(path: Path, size: int, most: int, remedy: str) -> None:
    if size > most:
        raise ValueError(
            f"{path} holds {size / 1e6:,.0f} MB, above the limit of {most / 1e6:,.0f} MB for this "
            f"kind of file. {remedy}"
        )


def _unzipped_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def read_text(path: Path, encoding: str | None = None) -> tuple[str, list[str]]:
    """The file's text, and a note if its encoding had to be guessed."""
    _require_size(path, path.stat().st_size, MOST_TEXT_BYTES, "Save it as .npy, or use fewer rows.")
    with path.open("rb") as stream:
        data = stream.read(MOST_TEXT_BYTES + 1)  # a pipe has no size to check
    _require_size(path, len(data), MOST_TEXT_BYTES, "Save it as .npy, or use fewer rows.")
    encoding = encoding or next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and data[:2000].count(0) > len(data[:2000]) / 4:
        encoding = "utf-16-le" if data[1:2000:2].count(0) > data[:2000:2].count(0) else "utf-16-be"
    notes = []
    try:
        text = data.decode(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        if encoding is not None:
            raise ValueError(
                f"{path} is not {encoding} text at byte {error.start}. Name its --encoding."
            ) from None
        # The five bytes that Windows-1252 leaves out keep their Latin-1 meaning.
        text = data.decode("latin-1").translate(
            {b: bytes([b]).decode("cp1252", "ignore") or chr(b) for b in range(128, 160)}
        )
        notes.append(f"{path.name} is not UTF-8, so it was read as Windows-1252 (see --encoding)")
    if len(re.findall("[\x01-\x08\x0e-\x19]", text[:4000])) > len(text[:4000]) / 50:
        raise ValueError(f"{path} is not a text table. Save it as CSV, TSV, .xlsx, .npy or .npz.")
    return text.lstrip("\ufeff").rstrip("\x1a"), notes


def _split(text: str, delimiter: str, path: Path, strict: bool) -> Iterator[tuple[int, list[Cell]]]:
    lines: Iterator[str] = io.StringIO(text.replace("\0", ""), newline="")
    if delimiter == " ":
        lines = (line.strip().removeprefix("# ").replace("\t", " ") for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            # A stray quote swallows the lines after it, and they would vanish without a trace.
            if strict and reader.line_num > number and _swallowed_rows(cells, delimiter):
                raise csv.Error("a quote opens a cell that swallows the rows below it")
            yield number, cells
    except csv.Error as error:
        if strict:
            raise ValueError(
                f"{path}, near row {max(number, 1)}: {error}. Fix the quotes."
            ) from None


def _swallowed_rows(cells: list[str], delimiter: str) -> bool:
    later_lines = (line for cell in cells for line in re.split("[\r\n]+", cell)[1:])
    return any(
        delimiter in line and any(map(looks_numeric, line.split(delimiter))) for line in later_lines
    )


def _sniff(text: str, path: Path) -> str:
    """The delimiter that splits most rows alike and lays bare the most numbers."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows = (cells for _, cells in _split(text[:2_000_000], delimiter, path, strict=False))
        sample = [cells for cells in itertools.islice(rows, 200) if any(map(text_of, cells))]
        numeric = [cells for cells in sample if any(map(looks_numeric, cells))]
        if not numeric:
            continue
        width, alike = Counter(map(len, numeric)).most_common(1)[0]
        if width > 1 and alike >= len(numeric) / 2:
            scores[delimiter] = sum(looks_numeric(cell) for cells in numeric for cell in cells)
            only_numbers = all(looks_numeric(cell) for cells in numeric[-5:] for cell in cells)
            if delimiter == " " and not only_numbers:
                scores[delimiter] = 0  # spaces are common in text, so they are the last resort
    return max(scores, key=lambda delimiter: scores[delimiter], default=",")


def read_delimited(path: Path, options: ReadOptions) -> Grid:
    text, notes = read_text(path, options.encoding)
    delimiter = options.delimiter
    if hint := re.match(r'"?sep=(.)"?[ ]*(?=[\r\n])', text):  # Excel's own way to say it
        text, delimiter = text[hint.end() :], delimiter or hint[1]
    delimiter = delimiter or _sniff(text, path)
    return Grid(list(_split(text, delimiter, path, strict=True)), delimiter, notes)


def _choose(path: Path, kind: str, names: list[str], usable: list[str], wanted: str | None) -> str:
    listed = ", ".join(map(repr, names))
    if wanted in names:
        return wanted
    if len(names) == 1 and wanted is None:
        return names[0]
    if wanted is not None:
        raise ValueError(f"{path} has no {kind} {wanted!r}. It has {listed}.")
    if len(usable) != 1:
        raise ValueError(f"{path} has the {kind}s {listed}. Choose one with --sheet.")
    return usable[0]


def read_workbook(path: Path, options: ReadOptions) -> Grid:
    import openpyxl

    def rows_of(sheet: Any) -> Iterator[tuple[Cell, ...]]:
        sheet.reset_dimensions()  # some programs write a wrong size
        cells = 0
        for row in sheet.iter_rows(values_only=True):
            cells += len(row) + 1
            if cells > _MOST_WORKBOOK_CELLS:
                raise OverflowError(f"it has over {_MOST_WORKBOOK_CELLS:,} cells")
            yield row

    size = _unzipped_size(path) if zipfile.is_zipfile(path) else 0
    _require_size(path, size, MOST_WORKBOOK_BYTES, "Save it as .npy, or use fewer rows.")
    try:
        with path.open("rb") as stream, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and other things that we do not read
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            sheets = {sheet.title: list(rows_of(sheet)) for sheet in book.worksheets}
    except Exception as error:  # openpyxl lets the errors of its zip and XML readers through
        raise ValueError(f"{path} cannot be read as .xlsx ({error}). Save it again.") from error
    usable = [
        name
        for name, rows in sheets.items()
        if sum(any(map(is_stored_number, row)) for row in rows[:200]) > 1
    ]
    name = _choose(path, "sheet", list(sheets), usable, options.sheet)
    notes = [f"read the sheet {name!r} of {path.name}"] if len(sheets) > 1 else []
    return Grid([(number, list(row)) for number, row in enumerate(sheets[name], 1)], None, notes)


def read_array(path: Path, options: ReadOptions) -> np.ndarray[Any, Any]:
    zipped = zipfile.is_zipfile(path) and path.suffix.lower() == ".npz"
    size = _unzipped_size(path) if zipped else path.stat().st_size
    _require_size(path, size, MOST_ARRAY_BYTES, "Use fewer rows, or the Python functions.")
    try:
        with path.open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        cause = "it holds pickled objects or is not an array" if "pickle" in str(error) else error
        raise ValueError(
            f"{path} cannot be read: {cause}. Save a plain numeric array with numpy.save."
        ) from error
    tables = [name for name, array in arrays.items() if getattr(array, "ndim", 0) == 2]
    wanted = None if "" in arrays else options.sheet
    return np.asarray(arrays[_choose(path, "array", list(arrays), tables, wanted)])
