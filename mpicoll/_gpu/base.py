"""What the device transports share, and the transport of a rank that is alone."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from mpicoll._base.arrays import Array, cupy, same_elements
from mpicoll._gpu import parcels, streams
from mpicoll._gpu.parcels import Stage
from mpicoll._gpu.transport import Host, Parts, Transport
from mpicoll._plan.ops import Reduction
from mpicoll.strided._gpu import copy_bytes, copy_disjoint


class DeviceTransport(Transport):
    """Moves parcels in stages. An exchange follows the current stream, and ends when it is done."""

    parcel_bytes: int

    def __init__(self, host: Host) -> None:
        self.host, self.rank, self.size = host, host.rank, host.size
        self.device: int = cupy().cuda.runtime.getDevice()

    @abstractmethod
    def move(self, stages: Iterator[Stage]) -> None:
        """Carries out the stages. Copies into the arriving views may be left on the stream."""

    def exchange(self, sends: Parts, recvs: Parts, parcel_bytes: int = 0) -> None:
        copy_own(sends, recvs, self.rank)
        most = parcel_bytes or self.parcel_bytes
        self.move(parcels.stages(sends, recvs, self.rank, most))
        self.settled((sends, recvs))
        streams.release()

    def settled(self, buffers: object) -> None:
        """Waits for the work queued so far on the current stream."""
        streams.until(self.host, streams.mark(), buffers, [self.rank])


class Alone(Transport):
    """With no peer to wait for, the host waits for nothing."""

    name, rank, size = "alone", 0, 1
    segment = 1 << 30

    def __init__(self) -> None:
        self.device: int = cupy().cuda.runtime.getDevice()

    def exchange(self, sends: Parts, recvs: Parts) -> None:
        copy_own(sends, recvs, 0)

    def reduce(self, how: Reduction, x: Array, out: Array | None, root: int | None) -> None:
        if out is not None and out.data.ptr != x.data.ptr:
            copy_bytes(out.data.ptr, x.data.ptr, x.nbytes)

    def reduce_scatter(self, how: Reduction, pieces: Sequence[Array], out: Array) -> None:
        self.reduce(how, pieces[0], out, None)


def copy_own(sends: Parts, recvs: Parts, rank: int) -> None:
    if rank in sends:
        pairs = zip(recvs[rank], sends[rank], strict=True)
        copy_disjoint([pair for pair in pairs if not same_elements(*pair)])
