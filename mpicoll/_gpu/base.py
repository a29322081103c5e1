"""What the device transports share, and the transport of a rank that is alone."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from mpicoll._base.arrays import Array, cupy
from mpicoll._gpu import parcels, streams
from mpicoll._gpu.parcels import Stage
from mpicoll._transport.base import Parts, Transport
from mpicoll._transport.fold import Fold
from mpicoll._transport.steps import Steps
from mpicoll.strided._gpu import copy_bytes, copy_disjoint


class DeviceTransport(Transport):
    """Moves parcels in stages. An exchange follows the current stream, and ends when it is done."""

    parcel_bytes: int

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.device: int = cupy().cuda.runtime.getDevice()

    @abstractmethod
    def move(self, stages: Iterator[Stage]) -> Steps[None]:
        """Carries out the stages. Copies into the arriving views may be left on the stream."""

    def exchange(self, sends: Parts, recvs: Parts, parcel_bytes: int = 0) -> Steps[None]:
        copy_own(sends, recvs, self.rank)
        most = parcel_bytes or self.parcel_bytes
        yield from self.move(parcels.stages(sends, recvs, self.rank, most))
        yield from self.settled((sends, recvs))
        streams.release()

    def settled(self, buffers: object) -> Steps[None]:
        """Waits for the work queued so far on the current stream."""
        return streams.until(streams.mark(), buffers, [self.rank])


class Alone(Transport):
    """With no peer to wait for, the host waits for nothing."""

    name, rank, size = "alone", 0, 1
    segment = 1 << 30

    def __init__(self) -> None:
        self.device: int = cupy().cuda.runtime.getDevice()

    def exchange(self, sends: Parts, recvs: Parts) -> Steps[None]:
        copy_own(sends, recvs, 0)
        yield from ()

    def reduce(self, fold: Fold, x: Array, out: Array | None, root: int | None) -> Steps[None]:
        if out is not None and out.data.ptr != x.data.ptr:
            copy_bytes(out.data.ptr, x.data.ptr, x.nbytes)
        yield from ()

    def reduce_scatter(self, fold: Fold, pieces: Sequence[Array], out: Array) -> Steps[None]:
        return self.reduce(fold, pieces[0], out, None)


def copy_own(sends: Parts, recvs: Parts, rank: int) -> None:
    if rank in sends:
        copy_disjoint(list(zip(recvs[rank], sends[rank], strict=True)))
