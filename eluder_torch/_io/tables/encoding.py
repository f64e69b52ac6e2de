"""Turn a file's bytes into text, and keep what is needed to write the same bytes back."""

import codecs
from dataclasses import dataclass, field
from pathlib import Path

import chardet

# Only one code page: a short table holds too few letters to tell code pages apart, and with more
# to choose from, Western names such as "año" are taken for Cyrillic or Japanese.
CODE_PAGE = "cp1252"
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Text holds these too, but chardet takes them for signs of binary data: the mark with which DOS
# programs end a file, the escape of a terminal's colours, and ASCII's four separators.
_TEXT_CONTROLS = bytes.maketrans(b"\x1a\x1b\x1c\x1d\x1e\x1f", b" " * 6)
_BIG_ENDIAN = (codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


@dataclass(frozen=True)
class Encoding:
    """How a text file spells its characters. `codec` itself writes no byte-order mark."""

    codec: str
    mark: str = ""
    assumed: bool = False  # neither the user nor the bytes named the code page
    # Names and labels are made plain for matching, which a code page may have no bytes for.
    as_typed: dict[str, str] = field(default_factory=dict)

    def holds(self, text: str) -> bool:
        for plain, typed in self.as_typed.items():
            text = text.replace(plain, typed)
        return text.encode(self.codec, "ignore").decode(self.codec) == text


def decode(data: bytes, path: Path, named: str | None) -> tuple[str, Encoding]:
    found = (
        named
        or chardet.detect(
            data.translate(_TEXT_CONTROLS),
            max_bytes=len(data) + 1,
            include_encodings=(*_UNICODE, CODE_PAGE),
            compat_names=False,
        )["encoding"]
    )
    if found is None:
        raise ValueError(
            f"{path} is not a text table. Save it as CSV, TSV, .xlsx, .npy or .npz, or, if it is "
            "text, name its --encoding."
        )
    try:
        codec = codecs.lookup(found).name.removesuffix("-sig")
        if codec in ("utf-16", "utf-32"):
            codec += "-be" if data.startswith(_BIG_ENDIAN) else "-le"
        text = data.decode(codec)
    except LookupError:
        raise ValueError(f"--encoding {named} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {found} text at byte {error.start}. Name its --encoding."
        ) from None
    mark = "\ufeff" * text.startswith("\ufeff")
    encoding = Encoding(codec, mark, assumed=not named and codec == CODE_PAGE)
    return text.lstrip("\ufeff").rstrip("\x1a"), encoding
