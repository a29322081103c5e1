"""Fast, checked collectives for NumPy and CuPy arrays under MPI."""
