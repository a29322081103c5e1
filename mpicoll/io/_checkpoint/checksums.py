"""The fastest CRC-32C that this processor has. It keeps the GIL, since chunks are short."""

import crc32c as library

from mpicoll._core import checksum


def _portable(data: bytes | memoryview, so_far: int = 0) -> int:
    return library.crc32c(data, so_far, gil_release_mode=0)


crc32c = checksum.crc32c or _portable
