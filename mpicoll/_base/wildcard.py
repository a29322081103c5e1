"""``mpicoll.ANY``. It is no integer, so that a miscomputed rank is never taken for it."""

import enum
from typing import Final


class Wildcard(enum.Enum):
    """Stands for any ``source``, or any ``tag``."""

    ANY = "ANY"

    def __repr__(self) -> str:
        return "mpicoll.ANY"


ANY: Final = Wildcard.ANY
