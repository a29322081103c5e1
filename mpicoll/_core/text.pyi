"""Reads numbers from text. ``src/text/parser.h`` explains the fields of the tuples."""

from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

# Its kind, its line, the number of sound values before it, and the text at fault.
_Fault: TypeAlias = tuple[
    Literal["number", "whole", "range", "empty", "comma", "space"], int, int, bytes
]

class Parser:
    """The state of one file's reading. For one thread at a time."""

    def __new__(
        cls,
        dialect: tuple[bool, bool, bool, bool, bool],
        range: tuple[bool, float, int, int],
        share: tuple[int, int, int],
        line: int,
        columns: int,
    ) -> Parser: ...
    @property
    def count(self) -> int:
        """The values gone by, of all shares."""

    @property
    def last_line(self) -> int:
        """The line of the latest of them."""

    def parse(
        self, text: bytes | memoryview, final: bool, until: int, out: NDArray[Any], /
    ) -> tuple[int, int, _Fault | None]:
        """Reads on, without the GIL, until ``count`` is ``until`` or more text is needed.

        Gives the bytes used, the 8-byte values stored in ``out``, and the fault if there is one.
        """

def is_number(token: str, /) -> bool: ...
def could_be_one_number(text: str, /) -> bool:
    """Whether the commas in it could be decimal commas or thousands separators."""
