"""Reads samples from a stored array, without loading it whole."""

import contextlib
import math
import tempfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll.io._arrays import ranges, tiles
from mpicoll.io._arrays.dataset import Dataset
from mpicoll.io._feeder.dealer import Dealer
from mpicoll.io._feeder.samples import Piece, Share, Team, Variable, convert
from mpicoll.io._formats.array import Converted, Transposed
from mpicoll.io._formats.contiguous import Contiguous
from mpicoll.io._formats.decoding import Decoder

# In bytes: a block of rows as a rule, and the most that one grows to so as to hold whole chunks.
_WINDOW = 16 << 20
_LARGEST_WINDOW = 64 << 20


class ArrayReader:
    """In a C-ordered file a rank skips to its samples. Other arrays are dealt out in blocks."""

    def __init__(
        self, variable: Variable, share: Share, dataset: Dataset, files: contextlib.ExitStack
    ) -> None:
        self._decoder: Decoder | None = None
        if isinstance(dataset, Converted) and isinstance(dataset.convert, Decoder):
            self._decoder, dataset = dataset.convert, dataset.stored
        self.variable, self._share, self._dataset = variable, share, dataset
        self._places = _places(variable, dataset)
        self._shape, self._stored = dataset.shape, dataset.dtype
        if self._places and dataset.dtype.names:
            self._shape = (*dataset.shape, len(self._places))
            self._stored = _common_dtype(variable, dataset.dtype, self._places)
        elif self._places:
            self._shape = (dataset.shape[0], len(self._places))
        self._dtype = _result_dtype(
            variable, self._decoder.dtype if self._decoder else self._stored
        )
        self._samples = _count_samples(variable, self._shape)
        self.length: int | None = self._samples

        if isinstance(dataset, Transposed) and isinstance(
            stored := _innermost(dataset), Contiguous
        ):
            source = stored.data.source  # Every block takes a little from all over the file.
            if source.size is None or (source.is_remote and dataset.nbytes > _WINDOW):
                stored.copy_to(files.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
                dataset.in_order = False
        self._dealer: Dealer | None = None
        if self._places or not isinstance(dataset, Contiguous) or dataset.has_gaps:
            self._blocks = tiles.grid(tiles.whole(dataset.shape), _block_shape(dataset))
            self._dealer = Dealer(share, variable.size, self._stored, self._read_block)

    def signature(self) -> object:
        if self._dealer is None or self._dataset.in_order:
            return None
        return self._dataset.shape, self._dataset.dtype, self._dataset.chunks

    def join(self, team: Team) -> "ArrayReader":
        assert self._dealer is not None
        self._dealer.join(team)
        return self

    def read(self, start: int, stop: int) -> Piece:
        share, size = self._share, self.variable.size
        stop = min(stop, self._samples)
        first, count = share.among(start), share.among(stop) - share.among(start)
        if self._dealer is None:
            stored = self._read_batches(first, count, is_last=stop == self._samples)
        else:
            while self._dealer.count < stop * size:
                self._dealer.deal(*self._dealer.fetch())
            stored = self._dealer.take(count * size)
        if (decoder := self._decoder) is None:
            return self._piece(stored, first, count, stop)
        # netCDF4 is not safe for threads, and the caller may be using it too.
        return Piece(stored, stop, finish=lambda: self._piece(decoder(stored), first, count, stop))

    def _piece(self, stored: NDArray[Any], first: int, count: int, stop: int) -> Piece:
        share, size = self._share, self.variable.size
        values, misfit = convert(stored, self._dtype)
        samples = values.reshape(count, *self.variable.dims)
        if misfit is None:
            return Piece(samples, stop)
        index, within = divmod(misfit, size)
        sound = share.in_file(first + index)
        place = [int(i) for i in np.unravel_index(sound * size + within, self._shape)]
        if self._places:
            place[-1] = self._places[place[-1]]
        message = (
            f"{self.variable.path}, element {place}: {stored[misfit]} does not fit {self._dtype}. "
            "Pass a dtype that holds it, or None for the file's own."
        )
        return Piece(samples[:index], sound, ValueError(message))

    def ending(self) -> str:
        return f"{self.variable.path}, of shape {self._dataset.shape},"

    def _read_batches(self, first: int, count: int, *, is_last: bool) -> NDArray[Any]:
        assert isinstance(self._dataset, Contiguous)
        share, size = self._share, self.variable.size
        dtype, data = self._dataset.stored_dtype, self._dataset.data
        values = np.empty(count * size, self._stored)
        whole, width = count - count % share.batch_size, size * dtype.itemsize
        if whole:
            batches = values[: whole * size].reshape(-1, share.batch_size * size)
            strides = share.round_size * width, dtype.itemsize
            ranges.read_strided(batches, data, share.in_file(first) * width, strides, dtype)
        if whole < count:
            at = share.in_file(first + whole) * width
            ranges.read_strided(values[whole * size :], data, at, [dtype.itemsize], dtype)
        if is_last:
            data.check_end()
        return values

    def _read_block(self, index: int) -> tuple[NDArray[Any], None]:
        if index >= len(self._blocks):
            return np.empty(0, self._stored), None
        box = tiles.box_at(self._blocks, index)
        block = np.empty(tiles.shape_of(box), self._dataset.dtype)
        self._dataset.fill(block, box)
        if names := block.dtype.names:
            block = np.stack([block[names[at]] for at in self._places], -1, dtype=self._stored)
        elif self._places:
            block = block[:, self._places]
        return block.reshape(-1), None


def _innermost(dataset: Dataset) -> Dataset:
    return _innermost(dataset.stored) if isinstance(dataset, Converted | Transposed) else dataset


def _block_shape(dataset: Dataset) -> tuple[int, ...]:
    """Of a run in C order, with whole chunks if that is not too much."""
    shape, itemsize = dataset.shape, dataset.dtype.itemsize
    if dataset.chunks and shape:
        rows = (dataset.chunks[0], *(max(length, 1) for length in shape[1:]))
        if math.prod(rows) * itemsize <= _LARGEST_WINDOW:
            return tiles.slab(shape, _WINDOW // 4 // itemsize, rows)
    most = (_LARGEST_WINDOW if dataset.chunks else _WINDOW) // itemsize
    return tiles.slab(shape, max(most, shape[1]) if len(shape) == 2 else most)


def _places(variable: Variable, dataset: Dataset) -> tuple[int, ...]:
    """Of the chosen fields of records, or columns of a matrix."""
    names = dataset.dtype.names
    if variable.columns is None:
        if names:
            raise TypeError(f"{variable.path} holds records. Choose from {names} with columns=.")
        return ()
    if len(dataset.shape) != (1 if names else 2):
        raise ValueError(
            f"{variable.path} has shape {dataset.shape}, but columns is for a matrix or a vector "
            "of records. It can be a dict, with an entry for each variable that needs one."
        )
    return variable.places(names or (), len(names) if names else dataset.shape[1])


def _common_dtype(
    variable: Variable, record: np.dtype[Any], places: tuple[int, ...]
) -> np.dtype[Any]:
    fields = [record[at] for at in places]
    if any(field.kind not in "biufc" for field in fields):
        raise TypeError(f"{variable.path} holds {record}. Choose fields that are single numbers.")
    common = np.result_type(*fields)
    rounds = common.kind in "fc" and any(f.kind in "iu" and f.itemsize == 8 for f in fields)
    if rounds and variable.dtype is not None and variable.dtype.kind in "iu":
        raise TypeError(
            f"{variable.path} holds {record}, whose chosen fields have only {common} in common, "
            "which would round the integers. Read those as a variable of their own."
        )
    return common


def _result_dtype(variable: Variable, stored: np.dtype[Any]) -> np.dtype[Any]:
    if stored.kind not in "biufc":
        raise TypeError(f"{variable.path} holds {stored}, not numbers. Save an array of numbers.")
    if variable.dtype is None:
        return stored.newbyteorder("=")
    if stored.kind == "c" and variable.dtype.kind != "c":
        raise TypeError(
            f"{variable.path} holds {stored}, whose imaginary parts {variable.dtype} would lose. "
            "Pass a complex dtype, or None for the file's own."
        )
    return variable.dtype


def _count_samples(variable: Variable, shape: tuple[int, ...]) -> int:
    """A sample is the array's last axes, perhaps flattened or unflattened, or a run of a vector."""
    values, size = math.prod(shape), variable.size
    axes, dims = (tuple(n for n in lengths if n != 1) for lengths in (shape, variable.dims))
    tails = (axes[k:] for k in range(len(axes) + 1))
    if len(axes) > 1 and not any(
        tail == dims or (math.prod(tail) == size and 1 in (len(tail), len(dims))) for tail in tails
    ):
        raise ValueError(
            f"{variable.path} has shape {shape}, whose last axes do not make samples of "
            f"{variable.dims}. For one sample per row, dims is {shape[1:]}."
        )
    if values % size:
        raise ValueError(
            f"{variable.path} has shape {shape}, which leaves {values % size} of the {size} values "
            f"of a last sample of {variable.dims}. Check dims."
        )
    return values // size
