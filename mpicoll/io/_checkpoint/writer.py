"""Writes a rank's blocks one after another in its file, and checksums them on the way."""

from collections.abc import Callable, Iterable

from crc32c import crc32c

from mpicoll._base.arrays import Array
from mpicoll.io import _messages
from mpicoll.io._arrays import dtypes, memory
from mpicoll.io._checkpoint import index
from mpicoll.io._storage import Storage

# This much is checksummed and then written, while it is still in the cache.
WINDOW_BYTES = 1 << 20
# After each write a background thread waits for its turn at the GIL, so it makes fewer.
BACKGROUND_WINDOW_BYTES = 16 << 20
_SHORT_BYTES = 64 << 10  # Shorter pieces are copied together, which costs less than a write each.


def write(
    storage: Storage,
    path: str,
    blocks: Iterable[tuple[Array, dtypes.DType]],
    nbytes: int,
    chunk_bytes: int,
    window_bytes: int,
) -> list[bytes]:
    """Gives each block's checksums. The blocks have ``nbytes`` in all."""
    with _messages.naming(path), storage.create(path, index.HEADER_BYTES + nbytes) as put:
        file = _File(put, index.header(nbytes), chunk_bytes, window_bytes)
        checksums = [file.add(memory.stream(x, dtype)) for x, dtype in blocks]
        file.flush()
    return checksums


class _File:
    def __init__(
        self, put: Callable[[memoryview], object], header: bytes, chunk: int, window: int
    ) -> None:
        self._put, self._chunk, self._window = put, chunk, window
        self._held, self._position = bytearray(header), len(header)

    def add(self, pieces: Iterable[memoryview]) -> bytes:
        checksums: list[int] = []
        room = 0  # In the last chunk.
        for piece in pieces:
            while piece:
                # Cut at multiples of the window, so that writes fill whole pages and stripes.
                rest = window = piece[: self._window - self._position % self._window]
                piece = piece[len(window) :]
                while rest:
                    if not room:
                        checksums.append(0)
                        room = self._chunk
                    part, rest = rest[:room], rest[room:]
                    # It keeps the GIL, for which a background thread would have to wait again.
                    checksums[-1] = crc32c(part, checksums[-1], 0)
                    room -= len(part)
                self._write(window)
        return b"".join([checksum.to_bytes(4, "little") for checksum in checksums])

    def flush(self) -> None:
        if self._held:
            self._put(memoryview(self._held))
            self._held = bytearray()

    def _write(self, data: memoryview) -> None:
        self._position += len(data)
        if len(data) >= _SHORT_BYTES:
            self.flush()
            self._put(data)
        else:
            self._held += data
            if not self._position % self._window:
                self.flush()
