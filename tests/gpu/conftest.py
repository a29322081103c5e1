"""Tests of one process with CuPy. tests/test_gpu.py runs them, on the stand-in or on a GPU."""

import gpus

collect_ignore_glob = gpus.UNCOLLECTED
