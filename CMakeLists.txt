cmake_minimum_required(VERSION 3.18)
project(mpicoll LANGUAGES CXX)

option(MPICOLL_WERROR "Treat compiler warnings as errors" OFF)
option(MPICOLL_SANITIZE "Build with AddressSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

# Contracting a*b+c into one instruction would make results depend on the processor.
add_compile_options(-Wall -Wextra -ffp-contract=off)
if(MPICOLL_WERROR)
  add_compile_options(-Werror)
endif()
if(MPICOLL_SANITIZE)
  add_compile_options(-fsanitize=address -fno-omit-frame-pointer -g)
  add_link_options(-fsanitize=address)
endif()
include(CheckIPOSupported)
check_ipo_supported(RESULT MPICOLL_LTO)
add_subdirectory(csrc)
