"""What the device transports share, and the transport of a rank that is alone."""

from abc import abstractmethod
from collections.abc import Sequence

from mpicoll._backends.gpu import chunks, streams
from mpicoll._backends.gpu.chunks import Stage
from mpicoll._backends.gpu.program import Pairs, Program
from mpicoll._backends.gpu.transport import Flat, Host, Parts, Transport
from mpicoll._base.arrays import Array, cupy


class DeviceTransport(Transport):
    """Its programs follow the current stream, and may leave work on it."""

    stream_ordered = False  # Its steps only queue work, and none makes the host wait for the GPU.
    captured = False  # A graph may hold its kernels.

    def __init__(self, host: Host) -> None:
        super().__init__(host.rank, host.size)
        self.host = host
        self.device: int = cupy().cuda.runtime.getDevice()
        self.event = cupy().cuda.Event(disable_timing=True)

    def settle(self, peers: Sequence[int]) -> None:
        """Waits for the work queued so far on the current stream, which depends on these ranks."""
        self.event.record()
        streams.until(self.host, self.event, peers, self.check)

    def check(self) -> None:
        """Raises if work that has been queued has failed."""

    def close(self, failed: bool) -> None:
        """Frees what the transport holds, without waiting for peers if a call has failed."""

    def stopped(self, seconds: float) -> bool:
        """After ``close``: whether within that time its kernels have been told to end."""
        return True


class HostDriven(DeviceTransport):
    """Moves chunks in stages, between which the ranks' hosts hear from each other."""

    chunk_bytes: int

    @abstractmethod
    def move(self, stages: Sequence[Stage]) -> None:
        """Carries out the stages. Copies into the arriving views may be left on the stream."""

    def exchange(self, program: Program, sends: Parts, recvs: Parts, chunk_bytes: int = 0) -> None:
        program.copy(own_copies(sends, recvs, self.rank))
        most = chunk_bytes or self.chunk_bytes
        program.add(self.move, list(chunks.stages(sends, recvs, self.rank, most)))


class Alone(DeviceTransport):
    """With no peer to wait for, the host waits for nothing."""

    name = "alone"
    segment = 1 << 30
    stream_ordered = True

    def exchange(self, program: Program, sends: Parts, recvs: Parts) -> None:
        program.copy(own_copies(sends, recvs, 0))

    def broadcast(self, program: Program, parts: Sequence[Array], root: int) -> None:
        pass

    def reduce(self, program: Program, flats: Sequence[Flat], root: int | None) -> None:
        program.copy([(out, x) for _, x, out in flats])


def own_copies(sends: Parts, recvs: Parts, rank: int) -> Pairs:
    return list(zip(recvs[rank], sends[rank], strict=True)) if rank in sends else []
