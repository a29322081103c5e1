add_library(copy_kernels STATIC copy.cpp)
