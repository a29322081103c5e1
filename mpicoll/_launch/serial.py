"""What mpicoll uses of ``mpi4py.MPI``, for one process that has no MPI library.

It takes that module's place inside mpicoll alone, as PETSc's MPIUNI does. Programs never see it.
"""

from collections import deque
from typing import Any, Self

THREAD_SERIALIZED, THREAD_MULTIPLE, CONGRUENT = 2, 3, 1
BYTE = IN_PLACE = MIN = MAX = BOR = COMM_TYPE_SHARED = ERRORS_RETURN = None


class Exception(RuntimeError):
    pass


class Status:
    count = 0


class Request:
    """It has always finished."""

    def Test(self) -> bool:
        return True

    @staticmethod
    def Testall(requests: object) -> bool:
        return True


class Message(bytes):
    def Recv(self, message: list[Any]) -> None:
        message[0][:] = self


class Comm:
    """It stands for its own group too."""

    rank, size = 0, 1

    def __init__(self, *_: object) -> None:
        self._sent: deque[Message] = deque()

    def Get_rank(self) -> int:
        return 0

    def Get_size(self) -> int:
        return 1

    def Compare(self, other: object) -> int:
        return CONGRUENT

    def Dup(self, *_: object) -> Self:
        return type(self)()

    Split_type = Create_group = Get_group = Incl = Dup

    def Idup(self) -> tuple[Self, Request]:
        return self.Dup(), Request()

    def Ibarrier(self, *_: object, **options: object) -> Request:
        return Request()

    # Reductions are all made in place.
    Allreduce = Bcast = Free = Set_errhandler = Set_attr = Ibarrier

    @staticmethod
    def Create_keyval(delete_fn: object) -> None:
        pass

    def Allgather(self, own: Any, everyones: Any) -> None:
        everyones[0] = own

    Gather = Allgather

    def Gatherv(self, own: list[Any], everyones: list[Any]) -> None:
        memoryview(everyones[0])[:] = own[0]

    def Issend(self, message: list[Any], dest: int) -> Request:
        self._sent.append(Message(message[0]))
        return Request()

    def Improbe(self, status: Status) -> Message | None:
        if not self._sent:
            return None
        status.count = len(self._sent[0])
        return self._sent.popleft()


Intracomm = Comm
COMM_WORLD = COMM_SELF = Comm()


def Query_thread() -> int:
    return THREAD_MULTIPLE


def Is_finalized() -> bool:
    return False
