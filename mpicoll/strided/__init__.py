"""Copies between arrays of any strides. None of this needs MPI."""
