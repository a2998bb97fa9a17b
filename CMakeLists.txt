cmake_minimum_required(VERSION 3.18)
project(edgevid LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)  # an app may have loaded an older msvcp140.dll
if(WIN32 AND NOT CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # MSVC has no vector extensions, and GCC does not align AVX's vectors on Windows' stack.
  message(FATAL_ERROR "On Windows, build with Visual Studio's \"C++ Clang tools for Windows\".")
elseif(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use vector extensions: build with GCC or Clang.")
endif()

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS
  kernels/module.cpp kernels/dispatch.cpp kernels/bind_preprocess.cpp kernels/bind_heads.cpp
  kernels/bind_backbone.cpp)
set_target_properties(_native PROPERTIES UNITY_BUILD ON)  # pybind11 is most of each file's time
find_package(Threads REQUIRED)
target_link_libraries(_native PRIVATE Threads::Threads)

# The compiler is asked for its target, which on macOS and Windows need not be this machine.
include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FOR_X86)
check_cxx_symbol_exists(__aarch64__ "" FOR_ARM)

# The kernels are written once and compiled for each instruction set.
set(KERNEL_OPTIONS -O3 -ffp-contract=fast -fno-math-errno -Wall -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND KERNEL_OPTIONS -Wno-maybe-uninitialized)  # GCC 12 says this of its own intrinsics
endif()
if(FOR_X86)
  list(APPEND KERNEL_OPTIONS -march=x86-64)  # whatever the compiler's default: each adds its own
endif()
function(add_isa name lanes)
  set(options ${KERNEL_OPTIONS} ${ARGN})
  if(MSVC)  # clang-cl
    list(TRANSFORM options PREPEND /clang:)
  endif()
  add_library(${name} OBJECT kernels/target.cpp)
  target_compile_definitions(${name} PRIVATE EDGEVID_ISA=${name} EDGEVID_LANES=${lanes})
  target_compile_options(${name} PRIVATE ${options})
  target_compile_definitions(_native PRIVATE EDGEVID_HAS_${name})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_isa(baseline 4)   # SSE2 or NEON
add_isa(wide 16 -O1)  # AVX-512's vector width on any processor, so that tests reach that logic
if(FOR_X86)
  add_isa(avx2 8 -mavx2 -mfma)
  add_isa(avx512 16 -mavx512bw -mfma)
  add_isa(avx512vnni 16 -mavx512bw -mavx512vnni -mfma)
  check_cxx_compiler_flag(-mavxvnni HAS_AVXVNNI)
  if(HAS_AVXVNNI)
    add_isa(avxvnni 8 -mavx2 -mavxvnni -mfma)
  endif()
elseif(FOR_ARM AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_isa(dotprod 4 -march=armv8.2-a+dotprod)  # on Apple's processors the baseline has it
endif()

install(TARGETS _native DESTINATION edgevid/kernels)
