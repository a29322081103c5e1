find_package(Threads REQUIRED)
include_directories(.)

# Builds the given sources as mpicoll._core.<name>.
function(mpicoll_extension name)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  target_link_libraries(${name} PRIVATE Python::NumPy Threads::Threads)
  install(TARGETS ${name} DESTINATION mpicoll/_core)
endfunction()

add_subdirectory(kernels/copy)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__GLIBC__ cstdlib MPICOLL_GLIBC)
if(MPICOLL_GLIBC)  # It needs that loader's indirect functions.
  add_subdirectory(watch)
endif()

nanobind_add_module(engine NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP NB_DOMAIN mpicoll
  base/memory.cpp
  kernels/copy/array.cpp kernels/copy/casts.cpp kernels/copy/cursor.cpp kernels/copy/format.cpp
  kernels/reduce/kernels.cpp kernels/reduce/reducer.cpp
  kernels/rows/list.cpp kernels/rows/partition.cpp
  transport/mpi/collectives.cpp transport/mpi/ompio.cpp transport/mpi/stream.cpp
  transport/shm/board.cpp transport/shm/heap.cpp transport/shm/pool.cpp transport/shm/stream.cpp
  sched/agreement.cpp sched/early.cpp sched/endpoint.cpp sched/engine.cpp sched/matching.cpp
  sched/operands.cpp sched/request.cpp sched/round.cpp sched/selection.cpp sched/transfers.cpp
  sched/handover.cpp sched/records.cpp sched/relay.cpp sched/validation.cpp
  bindings/engine/arguments.cpp bindings/engine/dtypes.cpp bindings/engine/enums.cpp
  bindings/engine/extremes.cpp bindings/engine/packets.cpp
  bindings/engine/gil.cpp bindings/engine/handles.cpp bindings/engine/methods.cpp
  bindings/engine/module.cpp bindings/engine/plan.cpp bindings/engine/results.cpp
  bindings/engine/runtime.cpp bindings/engine/snapshots.cpp bindings/engine/trace.cpp
  bindings/engine/waiting.cpp bindings/engine/workers.cpp)
# A short call passes through a dozen files.
set_target_properties(engine PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${MPICOLL_LTO})
target_link_libraries(engine PRIVATE copy_kernels Python::NumPy Threads::Threads)
install(TARGETS engine DESTINATION mpicoll/_core)

mpicoll_extension(_copy bindings/copy.cpp
  kernels/copy/join.cpp kernels/copy/threads.cpp kernels/copy/tiling.cpp)
target_link_libraries(_copy PRIVATE copy_kernels)

mpicoll_extension(_process
  bindings/process.cpp
  process/clock.cpp process/exit_hook.cpp process/relay.cpp process/watchdog.cpp)
mpicoll_extension(entries
  mpi4py/arrays.cpp mpi4py/buffers.cpp mpi4py/collective.cpp mpi4py/entry.cpp mpi4py/links.cpp
  mpi4py/log.cpp mpi4py/messages.cpp mpi4py/objects.cpp mpi4py/repeats.cpp mpi4py/started.cpp)
set_target_properties(entries PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${MPICOLL_LTO})
mpicoll_extension(exact bindings/exact.cpp
  kernels/exact/accumulator.cpp kernels/exact/blocks.cpp kernels/exact/bounds.cpp
  kernels/exact/kernels.cpp)
# No trap is enabled there, and this lets loops with comparisons be vectorised.
target_compile_options(exact PRIVATE -fno-trapping-math)
mpicoll_extension(rows bindings/rows.cpp kernels/rows/directory.cpp kernels/rows/rows.cpp)
mpicoll_extension(text bindings/text.cpp
  kernels/text/number.cpp kernels/text/parser.cpp kernels/text/stream.cpp kernels/text/table.cpp)
