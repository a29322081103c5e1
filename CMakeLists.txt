cmake_minimum_required(VERSION 3.18)
project(mpicoll LANGUAGES CXX)

option(MPICOLL_WERROR "Treat compiler warnings as errors" OFF)
set(MPICOLL_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("#include <charconv>
  int main(int, char** v) { double x; std::from_chars(*v, *v, x); }" MPICOLL_WHOLE_CXX17)
if(NOT MPICOLL_WHOLE_CXX17)
  message(FATAL_ERROR "mpicoll needs GCC 11 or later, or clang with that GCC's library, but the "
    "compiler is ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} (${CMAKE_CXX_COMPILER}). "
    "Load a newer one, such as RHEL's gcc-toolset-12, and name it in CXX; or install a wheel.")
endif()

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
  add_compile_options(-fsanitize=${MPICOLL_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${MPICOLL_SANITIZE})
  set(MPICOLL_LTO OFF)
else()
  include(CheckIPOSupported)
  check_ipo_supported(RESULT MPICOLL_LTO)
endif()
add_subdirectory(csrc)
