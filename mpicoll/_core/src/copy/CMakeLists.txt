add_library(copy_kernels STATIC copy.cpp plan.cpp)

mpicoll_extension(_copy module.cpp)
target_link_libraries(_copy PRIVATE copy_kernels)
