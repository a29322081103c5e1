mpicoll_extension(exact accumulator.cpp blocks.cpp kernels.cpp module.cpp)
