"""A file of named arrays."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any

from mpicoll.io import _messages
from mpicoll.io._arrays.dataset import Info
from mpicoll.io._formats.array import FileArray
from mpicoll.io._formats.versions import Version


class Container(ABC):
    def __init__(self, path: str, versions: Iterable[Version]) -> None:
        self.path = path
        #: Of the file, and of the others in which the arrays found so far have data.
        self.versions = list(versions)

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def info(self, name: str) -> Info: ...

    @abstractmethod
    def find(self, name: str, *, decode: bool) -> FileArray | None: ...

    def attribute_names(self) -> Collection[str]:
        """The file's own."""
        return ()

    def open(self, name: str | None, how_to_name: str, *, decode: bool) -> FileArray:
        """The array of this name, or the only one."""
        if name is None:
            if len(names := self.names()) != 1:
                choice = f" Choose one with {how_to_name}." if names else ""
                raise ValueError(f"{self.path} holds {_messages.listing(names)}.{choice}")
            [name] = names
        if (array := self.find(name, decode=decode)) is None:
            remark = ", only an attribute" if name in self.attribute_names() else ""
            raise ValueError(
                f"{self.path} has no array named {name!r}{remark}. "
                f"It holds {_messages.listing(self.names())}."
            )
        if array.dtype.hasobject:
            raise self.not_numbers(name, array.dtype)
        return array

    def label(self, name: str) -> str:
        return f"{name!r} in {self.path}"

    def not_numbers(self, name: str, held: object) -> TypeError:
        return TypeError(
            f"{self.path} holds {held} in {name!r}: strings of varying length or "
            "Python objects, which mpicoll does not read. Use the format's own library."
        )


def need(package: str, extra: str, purpose: str = "this format") -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package}: pip install 'mpicoll[{extra}]', or 'mpicoll[export]' "
            "for all formats"
        ) from error
