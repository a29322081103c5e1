"""Trees of ranks."""


def binary(place: int, count: int) -> tuple[int | None, range]:
    """The parent and the children of one of ``count`` places, of which 0 is the root."""
    return (place - 1) // 2 if place else None, range(2 * place + 1, min(2 * place + 3, count))
