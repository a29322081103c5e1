"""Files of arrays that other programs write and read. A file is known by its content."""

import contextlib
import os
import posixpath
import zipfile

from mpicoll.io import _fs
from mpicoll.io._arrays.dataset import Info
from mpicoll.io._formats import classic, hdf5, npy, source, versions, zarr
from mpicoll.io._formats.container import Container
from mpicoll.io._formats.source import Source

_ZIP = (b"PK\3\4", b"PK\5\6")
_FOREIGN = {
    (b"\x0e\x03\x13\x01",): "HDF4. Convert it with h4toh5.",
    (b"MATLAB 5.0",): "a MAT-file that is not HDF5. Save it with -v7.3, or use scipy.io.loadmat.",
    (b"\x28\xb5\x2f\xfd",): "compressed with Zstandard. Unpack it first.",
    (b"\xd0\xcf\x11\xe0",): "an Excel workbook. Save its numbers as .npy or as text.",
    (b"PAR1\x15",): "a Parquet file. Save its numbers as .npy or as text.",
}


def open_any(
    path: str, fs: _fs.FileSystem | None, files: contextlib.ExitStack, read_ahead: int
) -> Container | Source:
    """The bytes of a file that is in no format known here. ``files`` closes what it opens."""
    found, name = _fs.resolve_to_read(path, fs)
    if metadata := _zarr_metadata(found, name):
        # Whoever replaces a store writes that file anew.
        version = versions.of_names(source.spelled_alike(path), found, [metadata], name.rstrip("/"))
        store = zarr.Zarr(path, found, name.rstrip("/"), [version])
        store.let_grow()
        return store
    opened = source.open_source(path, fs, files, read_ahead)
    kind = _kind(opened)
    if kind is None:
        for magics, what in _FOREIGN.items():
            if opened.head().startswith(magics):
                raise ValueError(f"{path} is {what}")
        return opened
    if kind == "a .npy file":
        return npy.Npy(opened)
    if kind == "a netCDF file":
        return classic.Classic(opened)
    if opened.size is None:
        raise ValueError(f"{path} is {kind}, which cannot be read as a stream. Unpack it first.")
    if opened.is_remote and read_ahead != source.SEEKING:
        opened = source.open_source(path, fs, files, source.SEEKING)
    return hdf5.Hdf5(opened, files) if kind == "an HDF5 file" else _archive(opened, files)


def describe(path: _fs.Path, fs: _fs.FileSystem | None) -> dict[str, Info] | None:
    """None if there is no file of arrays at the path."""
    absent = contextlib.suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError)
    with source.naming(spelled := _fs.spell(path)), contextlib.ExitStack() as files, absent:
        if not isinstance(opened := open_any(spelled, fs, files, source.SEEKING), Source):
            return {name: opened.info(name) for name in opened.names()}
    return None


def _kind(opened: Source) -> str | None:
    if (head := opened.head()).startswith(npy.MAGIC):
        return "a .npy file"
    if head.startswith(classic.MAGICS):
        return "a netCDF file"
    if head.startswith(_ZIP):
        return "a zip archive"
    return "an HDF5 file" if hdf5.has_signature(opened) else None


def _zarr_metadata(fs: _fs.FileSystem, name: str) -> str | None:
    """The file that makes it a store. Raises for another kind of folder."""
    if _fs.is_local(fs) and os.path.isfile(name):
        return None
    is_folder = False
    # A web server shows a folder as a page or not at all, so there only the name can tell.
    if not name.rstrip("/").endswith(".zarr"):
        try:
            if not (is_folder := fs.info(name)["type"] == "directory"):
                return None
        except FileNotFoundError:
            pass
        except (NotImplementedError, OSError):  # It may open all the same, or else say why not.
            return None
    for each in zarr.METADATA:
        if fs.exists(metadata := posixpath.join(name, each)):
            return metadata
    if is_folder or fs.isdir(name):
        is_checkpoint = fs.exists(posixpath.join(name, "manifest.json"))
        what = "a checkpoint. Read it with io.load" if is_checkpoint else "a folder, but not Zarr"
        raise IsADirectoryError(f"{name!r} is {what}.")
    return None


def _archive(opened: Source, files: contextlib.ExitStack) -> Container:
    try:
        archive = files.enter_context(zipfile.ZipFile(opened.stream))
    except zipfile.BadZipFile as error:
        raise ValueError(f"{opened.path} is a zip archive, but damaged or cut short.") from error
    names = archive.namelist()
    stores = {folder for folder, name in map(posixpath.split, names) if name in zarr.METADATA}
    if stores:
        from fsspec.implementations.zip import ZipFileSystem

        if (root := posixpath.commonpath(stores)) not in stores:
            raise ValueError(
                f"{opened.path} holds several Zarr stores. Name one: zip://STORE::ARCHIVE"
            )
        return zarr.Zarr(opened.path, ZipFileSystem(opened.stream), root, opened.versions)
    if names and not any(name.endswith(".npy") for name in names):
        raise ValueError(
            f"{opened.path} is a zip archive without .npy files, as .xlsx files are. Save its "
            "numbers as .npy or as text, or name a member: zip://MEMBER::ARCHIVE"
        )
    return npy.Npz(opened, archive, files)
