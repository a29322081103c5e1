"""Named variables: arrays sharded over ranks, which workers update and read at their own pace."""

from mpicoll.params._placement import Block
from mpicoll.params._program import Program
from mpicoll.params._rules import SGD, Adagrad
from mpicoll.params._store import Store, open
from mpicoll.params._variable import Variable

__all__ = ["SGD", "Adagrad", "Block", "Program", "Store", "Variable", "open"]
