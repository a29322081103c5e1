"""A local or shared POSIX file system."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import posixpath
import shutil
import stat
import struct
from collections.abc import Callable, Iterable, Iterator
from io import FileIO

from mpicoll.io._arrays.ranges import LOCAL, File

_WRITEBACK_BYTES = 8 << 20  # The disk is set to work each time that this much has been written.
_SYNC_FILE_RANGE_WRITE = 2
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_F_OFD_SETLK = 37  # A lock of the open file, so two threads exclude each other too.
_NFS = 0x6969  # Its type, in statfs.
_LIBC = ctypes.CDLL(None, use_errno=True)


class Local:
    access = LOCAL
    holds_objects = False

    def exists(self, path: str) -> bool:
        """Raises if it cannot tell, since files are removed on the strength of the answer."""
        try:
            os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def refresh(self, folder: str) -> None:
        """Makes this node see the names that another has added, replaced or removed in a folder.

        An NFS client trusts what it knows of a folder's names until it opens the folder again.
        """
        try:
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        except FileNotFoundError:
            if (parent := posixpath.dirname(folder)) != folder:
                self.refresh(parent)
                if os.path.isdir(folder):
                    self.refresh(folder)
        except OSError:  # One may write in a folder that one may not list.
            pass

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def check_size(self, size: int) -> None:
        """``allocate`` finds out at once if a file is too large."""

    def size(self, path: str) -> int:
        return os.stat(path).st_size

    def folders(self, path: str) -> dict[str, bool]:
        """The names of the folders in this one, and whether each is a link."""
        with os.scandir(path) as entries:
            return {entry.name: entry.is_symlink() for entry in entries if os.path.isdir(entry)}

    def names(self, path: str) -> list[str]:
        """Of all that is in a folder."""
        return os.listdir(path)

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[File]:
        with _open_regular(path) as file:
            yield File(file.fileno())

    def read(self, path: str, most: int | None = None) -> bytes:
        with _open_regular(path) as file:
            return file.readall() if most is None else file.read(most)

    @contextlib.contextmanager
    def create(self, path: str, size: int) -> Iterator[Callable[[memoryview], object]]:
        """A new file, which is on the disk once the block has ended."""
        with FileIO(path, "x") as file:
            yield _Writer(file.fileno()).write
            os.fsync(file.fileno())

    def make_claim(self, path: str) -> None:
        """An empty file."""
        FileIO(path, "x").close()

    def allocate(self, path: str, size: int) -> None:
        """A new file that has its final size on the server, before another node opens it.

        An NFS client that writes past what it takes for the end of a file fills the rest of the
        page with zeros, and sends those too, over what another client has put there.
        """
        self.make_claim(path)
        self.resize(path, size)

    def resize(self, path: str, size: int) -> None:
        """Like ``allocate``, for a file that exists."""
        with FileIO(os.open(path, os.O_WRONLY), "w") as file:
            file.truncate(size)
            if _is_on_nfs(path):
                os.fsync(file.fileno())

    @contextlib.contextmanager
    def update(self, path: str) -> Iterator[Callable[[memoryview, int], object]]:
        """Writes at offsets in a file from ``allocate``, as other processes do, and syncs it."""
        # Not for reading too, or NFS would fetch whole pages and write others' bytes back.
        with FileIO(os.open(path, os.O_WRONLY), "w") as file:
            write = _Writer(file.fileno()).write
            if not _is_on_nfs(path):
                yield write
            else:
                with FileIO(os.open(path, os.O_WRONLY | os.O_DSYNC), "w") as exact:
                    pages = _Pages(write, _Writer(exact.fileno()).write)
                    yield pages.write
                    pages.flush()
            os.fdatasync(file.fileno())

    def forget(self, path: str) -> None:
        """Drops this node's cached pages of a file that it and others have just written.

        An NFS client takes the change in the file's date for its own doing, and keeps what it read
        meanwhile of the others' parts.
        """
        if _is_on_nfs(path):
            with FileIO(path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    @contextlib.contextmanager
    def lock(self, path: str, *, create: bool) -> Iterator[None]:
        """Raises ``BlockingIOError`` if it is held. It ends with its process, however that ends.

        It is on a byte that no file has, so it hinders no reader even where locks are mandatory.
        """

        def set_to(kind: int) -> None:
            try:
                fcntl.fcntl(
                    file, _F_OFD_SETLK, struct.pack("hhqqi0q", kind, os.SEEK_SET, 2**62, 1, 0)
                )
            except PermissionError as error:  # POSIX allows either answer.
                raise BlockingIOError from error
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL):
                    raise

        with FileIO(os.open(path, os.O_WRONLY | os.O_CREAT * create, 0o666), "w") as file:
            set_to(fcntl.F_WRLCK)
            try:
                yield
            finally:
                set_to(fcntl.F_UNLCK)  # A child that was forked meanwhile would keep it.

    def make_folder(self, path: str) -> None:
        parent = posixpath.dirname(path)
        if not os.path.lexists(parent):
            self.make_folder(parent)
        os.makedirs(path, exist_ok=True)
        self.sync_folder(parent)

    def sync_folder(self, path: str) -> None:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except PermissionError:  # One may write in a folder that one may not list.
            return
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not all file systems can.
                raise
        finally:
            os.close(descriptor)

    def publish(self, data: bytes, claim: str, target: str) -> None:
        """Replaces ``target`` in one step, unless the file ``claim`` is gone."""
        with open(claim, "r+b") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self.sync_folder(posixpath.dirname(claim))
        self.move(claim, target)

    def move(self, source: str, target: str) -> None:
        """A file at ``target`` is replaced in one step."""
        os.replace(source, target)
        self.sync_folder(posixpath.dirname(target))

    def move_if_free(self, source: str, target: str) -> bool:
        """Moves a file or a folder, unless ``target`` is more than an empty folder."""
        try:
            if os.path.isfile(source):
                with contextlib.suppress(OSError):  # Not all file systems have links.
                    os.link(source, target)
                if os.path.lexists(target) and not os.path.samefile(source, target):
                    return False
            self.move(source, target)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                return False
            raise
        return True

    def swap(self, source: str, target: str) -> bool:
        """Exchanges two folders in one step. False if the file system cannot, as NFS cannot."""
        if not (call := getattr(_LIBC, "renameat2", None)):
            return False
        if call(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target), _RENAME_EXCHANGE):
            if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
                return False
            raise OSError(code, os.strerror(code), target)
        self.sync_folder(posixpath.dirname(target))
        return True

    def remove(self, path: str, *, sync: bool = True) -> bool:
        """Removes a file, and tells whether it was there."""
        try:
            os.unlink(path)
        except FileNotFoundError:
            return False
        if sync:
            with contextlib.suppress(FileNotFoundError):
                self.sync_folder(posixpath.dirname(path))
        return True

    def remove_many(self, paths: Iterable[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def remove_tree(self, path: str) -> None:
        shutil.rmtree(path)

    def remove_if_empty(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(path)


class _Writer:
    """Keeps the disk busy while the data is still being copied, so that little is left to sync."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._start = self._stop = 0  # The run of bytes that the disk has not been told of.

    def write(self, data: memoryview, offset: int | None = None) -> None:
        if offset is not None and offset != self._stop:
            self._start_writeback(self._stop)
            self._start = self._stop = offset
        while data:
            count = os.pwrite(self._descriptor, data, self._stop)
            data, self._stop = data[count:], self._stop + count
        if self._stop - self._start >= _WRITEBACK_BYTES:
            self._start_writeback(self._stop - self._stop % _WRITEBACK_BYTES)  # No half page.

    def _start_writeback(self, edge: int) -> None:
        """Does not wait for the disk. It is only a hint: fsync reports what went wrong."""
        if edge > self._start and (call := getattr(_LIBC, "sync_file_range", None)):
            span = ctypes.c_int64(self._start), ctypes.c_int64(edge - self._start)
            call(self._descriptor, *span, _SYNC_FILE_RANGE_WRITE)
        self._start = edge


class _Pages:
    """Gives whole pages to one writer, and the parts of pages at the ends of a run to another.

    If an NFS client has a page in its cache, as it has when anyone on its node reads the file, it
    widens a write to that whole page, over what other clients put there. It does not for O_DSYNC.
    """

    def __init__(
        self, whole: Callable[[memoryview, int], None], part: Callable[[memoryview, int], None]
    ) -> None:
        self._whole, self._part = whole, part
        self._held, self._stop = b"", 0  # The end of the run, as far as it is within one page.

    def write(self, data: memoryview, offset: int) -> None:
        if offset != self._stop:
            self.flush()
        head = data[: -offset % mmap.PAGESIZE]
        self._held, self._stop = self._held + head, offset + len(head)
        if rest := data[len(head) :]:
            self.flush()
            cut = len(rest) - len(rest) % mmap.PAGESIZE
            self._whole(rest[:cut], self._stop)
            self._held, self._stop = bytes(rest[cut:]), offset + len(data)

    def flush(self) -> None:
        if held := self._held:
            write = self._whole if len(held) == mmap.PAGESIZE else self._part
            self._held = b""
            write(memoryview(held), self._stop - len(held))


@functools.lru_cache(maxsize=64)  # Each answer is a request to the server.
def _is_on_nfs(path: str) -> bool:
    status = (ctypes.c_long * 32)()  # Room for a struct statfs, which begins with the type.
    if _LIBC.statfs(os.fsencode(path), status):
        raise OSError(code := ctypes.get_errno(), os.strerror(code), path)
    return bool(status[0] == _NFS)


def _open_regular(path: str) -> FileIO:
    """Refuses a pipe or a device, which might never end."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(f"{path} is not a regular file")
    return FileIO(path)
