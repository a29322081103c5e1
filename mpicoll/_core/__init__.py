"""The C++ extensions, one for each folder of ``src``. None links MPI or CUDA."""
