"""The exchange of a rank whose neighbours cannot all be served in the usual way."""

from collections.abc import Collection

from mpicoll._backends.gpu.base import DeviceTransport
from mpicoll._backends.gpu.program import Program
from mpicoll._backends.gpu.staged import Staged
from mpicoll._backends.gpu.transport import Host, Parts


class Divided(Staged):
    """Some neighbours are reached by way of the host, and those that differ not at all.

    The others may have launched already, and so get their data even if the call fails here. What
    they send is then dropped.
    """

    def __init__(
        self,
        host: Host,
        usual: DeviceTransport,
        by_host: Collection[int],
        differing: Collection[int],
    ) -> None:
        super().__init__(host)
        self._usual, self._by_host, self._differing = usual, set(by_host), set(differing)

    def exchange(self, program: Program, sends: Parts, recvs: Parts, chunk_bytes: int = 0) -> None:
        if self._differing:
            recvs = {peer: list(map(program.empty_like, parts)) for peer, parts in recvs.items()}
        peers = {*sends, *recvs} - self._differing
        usual, by_host = peers - self._by_host, peers & self._by_host
        self._usual.exchange(program, _among(usual, sends), _among(usual, recvs))
        super().exchange(program, _among(by_host, sends), _among(by_host, recvs), chunk_bytes)
        if self._differing:
            program.end()


def _among(peers: Collection[int], parts: Parts) -> Parts:
    return {peer: each for peer, each in parts.items() if peer in peers}
