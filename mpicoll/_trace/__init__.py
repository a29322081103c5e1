"""Records of every call, written when ``MPICOLL_TRACE`` names a folder, and their analysis."""

from mpicoll._trace.writing import Recorder, recorder

__all__ = ["Recorder", "recorder"]
