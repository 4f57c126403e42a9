cmake_minimum_required(VERSION 3.18)
project(jquant LANGUAGES NONE)

option(JQUANT_WERROR "Treat compiler warnings as errors" OFF)
set(JQUANT_ISAS "portable;avx2;avxvnni;avx512bw;avx512;neon"
    CACHE STRING "The instruction sets to build")

# Without a working compiler the install still succeeds, and products run in XLA. CMake stops at a
# compiler that is missing or broken, so a project of its own finds that out first.
set(probe "${CMAKE_BINARY_DIR}/probe")
file(REMOVE_RECURSE "${probe}")
file(WRITE "${probe}/CMakeLists.txt" "cmake_minimum_required(VERSION 3.18)\nproject(probe CXX)\n")
execute_process(
  COMMAND "${CMAKE_COMMAND}" -S "${probe}" -B "${probe}/build" -G "${CMAKE_GENERATOR}"
          "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}"
  RESULT_VARIABLE no_compiler OUTPUT_QUIET ERROR_QUIET)
if(no_compiler OR WIN32)
  message(WARNING "No GCC or Clang was found. jquant will run on XLA, without its CPU kernels.")
  return()
endif()

enable_language(CXX)
include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra -ffp-contract=fast $<$<BOOL:${JQUANT_WERROR}>:-Werror>)

set(core jquant/cpu/core)
add_library(core STATIC ${core}/attend.cc ${core}/gather.cc ${core}/isa.cc
                        ${core}/matmul.cc ${core}/pool.cc)
target_link_libraries(core PUBLIC Threads::Threads)

# One copy of the kernels for each instruction set whose flags the compiler knows.
function(add_kernels isa)
  list(JOIN ARGN " " flags)
  check_cxx_compiler_flag("${flags}" knows_${isa})
  if(knows_${isa} AND isa IN_LIST JQUANT_ISAS)
    add_library(${isa} OBJECT ${core}/kernels.cc)
    target_compile_options(${isa} PRIVATE ${ARGN})
    target_compile_definitions(${isa} PRIVATE JQ_KERNELS=kernels_${isa})
    target_compile_definitions(core PRIVATE JQ_HAS_${isa})
    target_sources(core PRIVATE $<TARGET_OBJECTS:${isa}>)
  endif()
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 ${avx2})
  add_kernels(avxvnni ${avx2} -mavxvnni)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx512bw ${avx512})
  add_kernels(avx512 ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)
  add_library(jquant MODULE jquant/cpu/xla_ffi.cc)
  set_target_properties(jquant PROPERTIES SUFFIX .so)
  target_include_directories(jquant SYSTEM PRIVATE "${jaxlib}/include")
  target_link_libraries(jquant PRIVATE core)
  install(TARGETS jquant DESTINATION jquant/cpu)
else()
  add_executable(check_core tests/cpu/check_core.cc)
  target_include_directories(check_core PRIVATE ${core})
  target_link_libraries(check_core PRIVATE core)
endif()
