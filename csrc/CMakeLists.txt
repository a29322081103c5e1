find_package(Threads REQUIRED)
include_directories(.)

# Builds the given sources as mpicoll._core.<name>.
function(mpicoll_extension name)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  target_link_libraries(${name} PRIVATE Python::NumPy Threads::Threads)
  install(TARGETS ${name} DESTINATION mpicoll/_core)
endfunction()

add_subdirectory(copy)
add_subdirectory(engine)

mpicoll_extension(_copy bindings/copy.cpp copy/join.cpp copy/threads.cpp)
target_link_libraries(_copy PRIVATE copy_kernels)

mpicoll_extension(_process
  bindings/process.cpp process/exit_hook.cpp process/relay.cpp process/watchdog.cpp)
mpicoll_extension(exact bindings/exact.cpp exact/accumulator.cpp exact/blocks.cpp exact/kernels.cpp)
mpicoll_extension(rows bindings/rows.cpp rows/rows.cpp)
mpicoll_extension(text
  bindings/text.cpp text/number.cpp text/parser.cpp text/stream.cpp text/table.cpp)
