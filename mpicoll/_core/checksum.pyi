from collections.abc import Callable

crc32c: Callable[..., int] | None
"""Takes bytes, and perhaps the checksum of those before them."""
