"""Show, verify or export a checkpoint.

None of these needs MPI. The exit status is 1 if the checkpoint is missing or damaged.
"""

import argparse
import contextlib
import datetime
import os
import reprlib
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import filesize, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mpicoll import io
from mpicoll.errors import CheckpointError, Error
from mpicoll.io import _writers
from mpicoll.io._arrays import dtypes, plain
from mpicoll.io._arrays.plain import Key
from mpicoll.io._checkpoint import export, index, manifest
from mpicoll.io._checkpoint.reader import Reader
from mpicoll.io._storage import locate


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, action in {"show": _show, "verify": _verify, "export": _export}.items():
        command = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        command.set_defaults(action=action)
        command.add_argument(
            "path", help="a checkpoint's folder or URL; in a folder of checkpoints, the latest"
        )
    command.add_argument(
        "target", type=Path, help="FILE.h5, FOLDER.zarr, FILE.npy, or a FOLDER for .npy files"
    )
    command.add_argument(
        "--format", choices=["npy", "hdf5", "zarr"], help="default: by the target's suffix"
    )
    command.add_argument(
        "--name", action="append", help="export only this value; may be given several times"
    )


def run(args: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
        try:
            _open(args)
            status: int = args.action(args)
        except (Error, OSError, ImportError, TypeError, ValueError) as error:
            print(f"mpicoll checkpoint: {error}", file=sys.stderr)
            return 1
    return status


def _open(args: argparse.Namespace) -> None:
    """Adds the checkpoint's ``content`` and a ``reader`` to the arguments."""
    if os.path.basename(args.path) == manifest.NAME:
        args.path = args.path.removesuffix(manifest.NAME) or "."
    storage, folder = locate(args.path, None)
    try:
        args.content = manifest.read(storage, folder)
    except manifest.Absent:
        if not storage.exists(folder) or not (newest := io.latest(None, args.path)):
            raise
        args.path = newest
        storage, folder = locate(newest, None)
        args.content = manifest.read(storage, folder)
    args.reader = Reader(storage, folder, args.content.chunk_bytes)


def _show(args: argparse.Namespace) -> int:
    """List the values, from the manifest alone."""
    content: manifest.Manifest = args.content
    table = Table(box=None, pad_edge=False)
    for title in ("name", "type", "shape", "blocks", "size", "value"):
        table.add_column(title, overflow="fold")
    for name, value in content.values.items():
        label = name if name.isprintable() and name else repr(name)
        if not isinstance(value, index.Array):
            outline = plain.map_arrays(value, Key(name), lambda *_: ...)
            table.add_row(*map(Text, [label, type(value).__name__, "", "", "", _glimpse(outline)]))
        for key, array in content.arrays([name]).items():
            cells = [_spell(array), str(array.shape), str(len(array.offsets))]
            row = [label + key.indices, *cells, filesize.decimal(array.nbytes)]
            table.add_row(*map(Text, row))
    when = datetime.datetime.fromtimestamp(content.completed // 10**6, datetime.UTC)
    print(f"{args.path}: {_amount(content)}, completed {when:%Y-%m-%d %H:%M:%S} UTC")
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
    return 0


def _verify(args: argparse.Namespace) -> int:
    """Check every byte against its checksum, and name each damaged file."""
    content: manifest.Manifest = args.content
    arrays = content.arrays().values()
    faults = []
    with _progress("verifying", sum(array.nbytes for array in arrays)) as advance:
        for blocks in content.blocks().values():
            try:
                args.reader.verify(blocks, advance)
            except (CheckpointError, OSError) as error:
                faults.append(str(error))
    if faults:
        print(*faults, sep="\n", file=sys.stderr)
        raise CheckpointError(f"{args.path} is damaged: {len(faults)} bad of {_amount(content)}")
    print(f"{args.path} is sound: {_amount(content)}")
    return 0


def _export(args: argparse.Namespace) -> int:
    """Write each array whole, as .npy, HDF5 or Zarr."""
    content: manifest.Manifest = args.content
    content.require(args.name or (), args.path)
    chosen = list(dict.fromkeys(args.name or content.values))
    form = args.format or _writers.BY_SUFFIX.get(args.target.suffix.lower(), "npy")
    total = sum(array.nbytes for array in content.arrays(chosen).values())
    with _progress("exporting", total) as advance:
        export.export(args.reader, content, chosen, args.target, form, advance)
    print(f"{args.path} is exported to {args.target}: {filesize.decimal(total)}")
    return 0


@contextlib.contextmanager
def _progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and nothing in a log."""
    console = Console(stderr=True)
    with progress.Progress(
        *progress.Progress.get_default_columns(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        console=console,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(what, total=total)
        yield lambda count: bar.advance(task, count)


def _amount(content: manifest.Manifest) -> str:
    files = len({file for array in content.arrays().values() for file in array.tiling.files})
    nbytes = sum(array.nbytes for array in content.arrays().values())
    return f"{files} file{'s' * (files != 1)}, {filesize.decimal(nbytes)}"


def _spell(array: index.Array) -> str:
    if isinstance(array.dtype, dict) and "ml_dtypes" in array.dtype:
        return ascii(array.dtype["ml_dtypes"]).strip("'")
    dtype = dtypes.decode(array.dtype, opaque=True)
    return str(dtype) if dtype.names is None else f"record{reprlib.repr(dtype.names)}"


def _glimpse(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # An integer with more digits than Python will print.
        return "..."
