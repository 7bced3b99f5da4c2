# The CPU kernels: one shared library for each instruction set, which speech/kernels/native/library.py chooses among.
#
# A library that this machine has no compiler for is left out, and the package runs on torch's operators. An error in
# the kernels' own source stops the build.
cmake_minimum_required(VERSION 3.18)
project(shardwright LANGUAGES NONE)
include(CheckCXXSourceCompiles)
include(CheckLanguage)

option(REQUIRE_KERNELS "Fail instead of leaving a library out" OFF)
set(LEVELS "" CACHE STRING "The instruction sets to build for. Empty means all of this architecture's")

set(native "${PROJECT_SOURCE_DIR}/src/shardwright/speech/kernels/native")
set(destination "${native}/lib")
if(SKBUILD_STATE STREQUAL "wheel")
  set(destination shardwright/speech/kernels/native/lib)
elseif(SKBUILD_STATE STREQUAL "editable")
  file(WRITE "${PROJECT_BINARY_DIR}/shardwright.pth" "${PROJECT_SOURCE_DIR}/src\n")
  install(FILES "${PROJECT_BINARY_DIR}/shardwright.pth" DESTINATION .)
endif()

function(leave_out what why)
  if(REQUIRE_KERNELS)
    message(FATAL_ERROR "Cannot build ${what}: ${why}.")
  endif()
  message(WARNING "Leaving out ${what}: ${why}.")
endfunction()

check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
else()
  unset(CMAKE_CXX_COMPILER CACHE)  # Look again next time.
endif()
# They are written with the vector types of GCC and clang, which Microsoft's compiler lacks.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 9)
  leave_out("the kernels" "they need g++ or clang, 9 or newer, on the path or named in CXX")
  return()
endif()
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)  # To link, zig would build its C++ library for each instruction set.

# A library's name holds the digest of its source, as library.py computes it, so a stale one is never found.
file(GLOB sources CONFIGURE_DEPENDS "${native}/*.h" "${native}/*.cpp")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
set(hashes "")
foreach(source IN LISTS sources)
  file(SHA256 "${source}" hash)
  string(APPEND hashes "${hash}")
endforeach()
string(SHA256 digest "${hashes}")
string(SUBSTRING "${digest}" 0 16 digest)

set(suffix .so)
if(WIN32)
  set(suffix .dll)
endif()
if(IS_ABSOLUTE "${destination}")
  install(CODE "
    file(GLOB stale [[${destination}/*${suffix}]])
    list(FILTER stale EXCLUDE REGEX ${digest})
    foreach(library IN LISTS stale)
      file(REMOVE \"\${library}\")
    endforeach()")
endif()

# `instruction` is the newest that the level needs, since the assembler may be older than the compiler.
function(add_kernels level instruction)
  if(LEVELS AND NOT level IN_LIST LEVELS)
    return()
  endif()
  set(flags -O3 -std=c++17 -fvisibility=hidden -fno-strict-aliasing -fno-math-errno -fno-sized-deallocation ${ARGN})
  list(JOIN flags " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("int main() { asm(\"${instruction}\"); }" compiles_${level})
  if(NOT compiles_${level})
    leave_out("the ${level} kernels" "${CMAKE_CXX_COMPILER} lacks these instructions")
    return()
  endif()
  add_library(${level} SHARED "${native}/kernels.cpp")
  target_compile_options(${level} PRIVATE ${flags})
  target_link_libraries(${level} PRIVATE Threads::Threads)
  target_compile_definitions(${level} PRIVATE SOURCE_DIGEST=${digest})  # Recompiles whatever the files' times say.
  set_target_properties(${level} PROPERTIES PREFIX "" SUFFIX ${suffix} OUTPUT_NAME "${level}-${digest}")
  install(PROGRAMS $<TARGET_FILE:${level}> DESTINATION "${destination}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(vnni ${avx512} -mavx512vnni)
  add_kernels(avx2 "vpmaddubsw %ymm0, %ymm0, %ymm0" ${avx2})
  add_kernels(avx512 "vpmaddubsw %zmm0, %zmm0, %zmm0" ${avx512})
  add_kernels(avx512_vnni "vpdpbusd %zmm0, %zmm0, %zmm0" ${vnni})
  # This library also uses AMX where the processor has it, if the assembler knows it and the system is Linux.
  check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" assembles_amx)
  if(assembles_amx AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set(amx -DHAS_AMX)
  endif()
  add_kernels(avx512_bf16 "vdpbf16ps %zmm0, %zmm0, %zmm0" ${vnni} -mavx512bf16 ${amx})
elseif(APPLE)  # Every one of Apple's ARM chips has dot products.
  add_kernels(neon_dot "sdot v0.4s, v0.16b, v0.16b")
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_kernels(neon_dot "sdot v0.4s, v0.16b, v0.16b" -march=armv8.2-a+dotprod)
else()
  leave_out("the kernels" "there are none for ${CMAKE_SYSTEM_PROCESSOR}")
endif()
