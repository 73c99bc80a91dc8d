cmake_minimum_required(VERSION 3.25)
project(jax_spec LANGUAGES CXX)

set(JAX_SPEC_CUDA AUTO CACHE STRING "Build the CUDA handlers: ON, OFF, or AUTO where nvcc is found")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 17)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

function(add_handlers name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${name} SYSTEM PRIVATE ${JAXLIB}/include)
  install(TARGETS ${name} DESTINATION jax_spec)
endfunction()

add_handlers(_cpu cpu/module.cc cpu/pool.cc cpu/isa_portable.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_cpu PRIVATE cpu/isa_avx2.cc cpu/isa_avx512.cc cpu/isa_avx512_bf16.cc)
endif()
# Without contraction, the source alone decides how each sum is rounded.
target_compile_options(_cpu PRIVATE -ffp-contract=off -Wall -Wextra -Wno-psabi)
target_link_libraries(_cpu PRIVATE Threads::Threads)

if(JAX_SPEC_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  set(JAX_SPEC_CUDA ${CMAKE_CUDA_COMPILER})
endif()
if(JAX_SPEC_CUDA)
  # Listed, because the machine that builds may have no card. Newer ones compile sm_90's PTX.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "")
  enable_language(CUDA)
  add_handlers(_cuda cuda/module.cu)
endif()
