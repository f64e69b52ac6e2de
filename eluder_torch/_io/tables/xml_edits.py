"""Edit XML by byte offsets. A parser that wrote it out again would respell all of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from xml.parsers import expat

Edit = tuple[int, int, bytes]  # these bytes replace those from the first offset up to the second

_TAG = re.compile(rb"""<(?:[^>"']|"[^"]*"|'[^']*')*>""")
_ATTRIBUTE = re.compile(rb"""\s([^\s=]+)\s*=\s*(?:"[^"]*"|'[^']*')""")


@dataclass
class Element:
    """Its opening tag, `tag`, stands at `start`. Its contents end at `inner_end`."""

    prefix: str
    name: str
    attributes: dict[str, str]
    tag: bytes
    start: int
    inner_end: int = 0
    end: int = 0
    children: list["Element"] = field(default_factory=list)

    def all(self, name: str) -> list["Element"]:
        return [child for child in self.children if child.name == name]

    def set(self, name: str, value: str) -> list[Edit]:
        """Change an attribute, if the element has it."""
        own = [found for found in _ATTRIBUTE.finditer(self.tag) if found[1] == name.encode()]
        text = f' {name}="{value}"'.encode()
        return [(self.start + found.start(), self.start + found.end(), text) for found in own]

    def append(self, contents: bytes) -> Edit:
        if self.tag.endswith(b"/>"):
            return (
                self.end - 2,
                self.end,
                b">%s</%s>" % (contents, (self.prefix + self.name).encode()),
            )
        return self.inner_end, self.inner_end, contents


def parse(xml: bytes, on_end: Callable[[Element], None] = lambda _: None) -> Element:
    """The root. `on_end` sees each element once it is whole, and may drop its children."""
    parser, stack = expat.ParserCreate("utf-8"), [Element("", "", {}, b"", 0)]

    def start(name: str, attributes: dict[str, str]) -> None:
        tag, (prefix, colon, own) = _TAG.match(xml, parser.CurrentByteIndex), name.rpartition(":")
        if tag is None:  # the offsets are not those of these bytes
            raise expat.ExpatError("it is not UTF-8")
        stack.append(Element(prefix + colon, own, attributes, tag[0], tag.start()))

    def end(_: str) -> None:
        element = stack.pop()
        element.inner_end = element.end = element.start + len(element.tag)
        if not element.tag.endswith(b"/>"):
            element.inner_end = parser.CurrentByteIndex
            element.end = xml.index(b">", element.inner_end) + 1
        on_end(element)
        stack[-1].children.append(element)

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.Parse(xml, True)
    return stack[0].children[0]


def edited(xml: bytes, edits: list[Edit]) -> bytes:
    """The edits must not overlap. Insertions at one offset keep their order."""
    parts, done = [], 0
    for start, end, text in sorted(edits, key=lambda edit: edit[:2]):
        parts += [xml[done:start], text]
        done = end
    return b"".join([*parts, xml[done:]])
