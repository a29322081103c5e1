"""What the tests of ordinary files share: each format, as its own library writes and reads it."""

import gzip
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import zarr


def npy(folder, x):
    np.save(folder / "x.npy", x)
    return folder / "x.npy"


def npy_gz(folder, x):
    path = npy(folder, x)
    path.write_bytes(gzip.compress(path.read_bytes(), 1))
    return path


def npz(folder, x):
    np.savez_compressed(folder / "x.npz", x=x)
    return folder / "x.npz"


def hdf5(folder, x, userblock_size=None, **options):
    with h5py.File(folder / "x.h5", "w", userblock_size=userblock_size) as file:
        file.create_dataset("x", data=x, **options)
    return folder / "x.h5"


def chunks(x):
    return tuple(-(-length // 2) or 1 for length in x.shape)


def store(folder, x, **options):
    group = zarr.open_group(folder / "x.zarr", mode="w", zarr_format=options.pop("version", 3))
    group.create_array("x", data=x, chunks=chunks(x), **options)
    return folder / "x.zarr"


def zipped_store(folder, x):
    return Path(shutil.make_archive(folder / "x.zarr", "zip", store(folder, x)))


#: Each makes a file in a folder, with one array named x.
STORES = {
    "npy": npy,
    "npy fortran": lambda folder, x: npy(folder, np.asfortranarray(x)),
    "npy gzip": npy_gz,
    "npz": npz,
    "npz fortran": lambda folder, x: npz(folder, np.asfortranarray(x)),
    "hdf5": hdf5,
    "hdf5 after a user block": lambda folder, x: hdf5(folder, x, 512),
    "hdf5 gzip": lambda folder, x: hdf5(folder, x, chunks=chunks(x), compression=1, shuffle=True),
    "zarr 2": lambda folder, x: store(folder, x, version=2, order="F"),
    "zarr 3": store,
    "zarr shards": lambda folder, x: store(folder, x, shards=tuple(2 * n for n in chunks(x))),
    "zarr zip": zipped_store,
}

SUFFIXES = [".npy", ".h5", ".zarr"]


def as_values(path, x):
    return x if str(path).endswith(".npy") else {"x": x}


def stored(path, name="x"):
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".zarr":
        return np.asarray(zarr.open_group(path, mode="r")[name][...])
    with h5py.File(path) as file:
        return file[name][...]


def bytes_read():
    """By this process's system calls so far."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])
