cmake_minimum_required(VERSION 3.25)
project(keel LANGUAGES CXX)

option(KEEL_TESTS "Build the fakes that the tests use" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(MSVC)
  add_compile_options(/utf-8 /bigobj /permissive- /Zc:preprocessor)
else()
  # Without contraction the CPU reference rounds alike on every platform.
  add_compile_options(-Wall -Wextra -Wno-unknown-pragmas -ffp-contract=off)
endif()
if(WIN32)
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN _USE_MATH_DEFINES _CRT_SECURE_NO_WARNINGS SPDLOG_WCHAR_FILENAMES)
  link_libraries(advapi32)
endif()

find_package(Threads REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)
include(cmake/python.cmake)
include(cmake/kernels.cmake)
include_directories(native)

# A static library keel_<layer> from native/<layer>/, which may use the libraries named after it.
function(keel_add_layer layer)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/${layer}/*.cpp)
  add_library(keel_${layer} STATIC ${sources})
  target_link_libraries(keel_${layer} PUBLIC ${ARGN})
endfunction()

# fmt is header-only too, so that the module needs neither library where it runs.
add_library(keel_third_party INTERFACE)
target_include_directories(keel_third_party SYSTEM INTERFACE
  $<TARGET_PROPERTY:spdlog::spdlog_header_only,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(keel_third_party INTERFACE FMT_HEADER_ONLY
  $<FILTER:$<TARGET_PROPERTY:spdlog::spdlog_header_only,INTERFACE_COMPILE_DEFINITIONS>,INCLUDE,^SPDLOG_>)
target_link_libraries(keel_third_party INTERFACE nlohmann_json::nlohmann_json)

keel_add_layer(reference Threads::Threads)
keel_add_layer(runtime keel_reference keel_images keel_cuda_headers keel_third_party ${CMAKE_DL_LIBS})
keel_add_layer(safety keel_runtime)
keel_add_layer(bindings keel_safety keel_python)

# Python reads the same table, where there may be no module.
set(fatal_errors keel_attention/safety/fatal_errors.csv)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${fatal_errors})
file(STRINGS ${fatal_errors} codes REGEX "^[0-9]")
list(TRANSFORM codes REPLACE ",.*" "")
list(JOIN codes "," codes)
set_source_files_properties(native/runtime/cuda/cuda_driver.cpp PROPERTIES COMPILE_DEFINITIONS "KEEL_FATAL_ERRORS=${codes}")

# These two layers are mostly templates of their libraries and hold no hot loop. As one lightly optimised unit each,
# they compile several times faster.
foreach(layer keel_safety keel_bindings)
  set_target_properties(${layer} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${layer} PRIVATE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O1>)
endforeach()

# The module carries the identity of its sources, by which a stale binary is noticed.
file(GLOB_RECURSE native_files CONFIGURE_DEPENDS native/* cmake/*.cmake cmake/*.py cmake/*.map)
add_custom_command(OUTPUT source_id.cpp
  COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/cmake/generate.py source_id.cpp
  DEPENDS ${native_files} ${fatal_errors} CMakeLists.txt keel_attention/freshness.py VERBATIM)

set(KEEL_MODULE_DIR ${PROJECT_SOURCE_DIR}/keel_attention CACHE STRING "Where the module is written")
keel_add_module(_native ${KEEL_MODULE_DIR} source_id.cpp)
target_link_libraries(_native PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,keel_bindings>)
if(NOT WIN32)
  target_link_options(_native PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
endif()

if(KEEL_TESTS)
  add_subdirectory(tests/fakes)
endif()
