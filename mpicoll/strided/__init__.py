"""Copies between arrays of any strides, near the speed of memory. None of this needs MPI."""

from mpicoll.strided._calls import assemble, concatenate, copy, split

__all__ = ["assemble", "concatenate", "copy", "split"]
