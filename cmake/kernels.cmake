# The library keel_images: every native/kernels/**/*.cu as a compressed fat binary, behind runtime/cuda/images.h.
set(KEEL_CUDA_ARCHITECTURES "75;80;86;89;90;120" CACHE STRING "Architectures to compile for; 80 adds PTX, 90 adds Hopper")
set(KEEL_NVCC_FLAGS "" CACHE STRING "More flags for nvcc or NVRTC")
set(KEEL_NVRTC "" CACHE PATH "The folder of NVIDIA's wheels, to compile with NVRTC instead of nvcc")
set(KEEL_NVCC_HOST_COMPILER "" CACHE FILEPATH "The compiler that nvcc preprocesses with, if not the one on PATH")
set(KEEL_IMAGES "" CACHE PATH "The images folder of another build, to embed instead of compiling the kernels")

if(KEEL_NVRTC)
  set(kernel_compiler nvrtc)
  set(KEEL_CUDA_INCLUDE ${KEEL_NVRTC}/include)
  file(STRINGS ${KEEL_CUDA_INCLUDE}/cuda.h definition REGEX "^#define CUDA_VERSION ")
  string(REGEX MATCH "[0-9]+" cuda_version "${definition}")
else()
  set(kernel_compiler nvcc)
  find_program(KEEL_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin REQUIRED)
  file(REAL_PATH ${KEEL_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH nvcc_folder)
  find_path(KEEL_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include NO_CMAKE_FIND_ROOT_PATH REQUIRED)
  execute_process(COMMAND ${KEEL_NVCC} --version OUTPUT_VARIABLE banner COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "release ([0-9]+)\\.([0-9]+)" release "${banner}")
  math(EXPR cuda_version "1000 * ${CMAKE_MATCH_1} + 10 * ${CMAKE_MATCH_2}")
endif()
add_library(keel_cuda_headers INTERFACE)
target_include_directories(keel_cuda_headers SYSTEM INTERFACE ${KEEL_CUDA_INCLUDE})

# Each of these two compiles `source` to `image`, for targets such as sm_80 (machine code) and compute_80 (PTX).
function(keel_compile_with_nvcc image source targets flags comment)
  if(MSVC)
    list(APPEND flags -ccbin ${CMAKE_CXX_COMPILER} -Xcompiler=/Zc:preprocessor)
  elseif(KEEL_NVCC_HOST_COMPILER)
    list(APPEND flags -ccbin ${KEEL_NVCC_HOST_COMPILER})
  endif()
  list(TRANSFORM targets REPLACE ".+_(.+)" "-gencode=arch=compute_\\1,code=\\0")
  # nvcc garbles an include path that has an apostrophe, as a user's folder may.
  file(REAL_PATH ${PROJECT_BINARY_DIR} from)
  file(REAL_PATH ${PROJECT_SOURCE_DIR}/native to)
  file(RELATIVE_PATH headers ${from} ${to})
  add_custom_command(OUTPUT ${image}
    COMMAND ${KEEL_NVCC} -std=c++20 -O3 --fatbin -Xfatbin=-compress-all ${targets} ${flags}
            -I${headers} -MD -MF ${image}.d -o ${image} ${source}
    DEPENDS ${source} DEPFILE ${image}.d COMMENT ${comment} VERBATIM)
endfunction()

function(keel_compile_with_nvrtc image source targets flags comment)
  list(JOIN targets "," targets)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS native/kernels/*.h native/kernels/*.cuh)
  add_custom_command(OUTPUT ${image}
    COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/cmake/nvrtc.py
            ${KEEL_NVRTC} ${image} ${source} ${targets} ${flags}
    DEPENDS ${source} ${headers} cmake/nvrtc.py COMMENT ${comment} VERBATIM)
endfunction()

function(keel_compile_kernels result)
  separate_arguments(flags NATIVE_COMMAND "${KEEL_NVCC_FLAGS}")
  list(TRANSFORM KEEL_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE portable)
  if(80 IN_LIST KEEL_CUDA_ARCHITECTURES)
    list(APPEND portable compute_80)
  endif()
  if(90 IN_LIST KEEL_CUDA_ARCHITECTURES)
    set(hopper sm_90a)
  endif()

  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/images)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/kernels/*.cu)
  foreach(source IN LISTS sources)
    set(targets ${portable})
    if(source MATCHES "/kernels/hopper/")
      set(targets ${hopper})
    endif()
    if(NOT targets)
      continue()
    endif()
    cmake_path(GET source STEM stem)
    set(image ${PROJECT_BINARY_DIR}/images/${stem}.fatbin)
    cmake_language(CALL keel_compile_with_${kernel_compiler}
      ${image} ${source} "${targets}" "${flags}" "Compiling the kernels of ${stem}")
    list(APPEND compiled ${image})
  endforeach()
  set(${result} ${compiled} PARENT_SCOPE)
endfunction()

# The cards and drivers that the module accepts follow from how its images were compiled, which their folder records.
list(JOIN KEEL_CUDA_ARCHITECTURES "," architectures)
set(compiled_for KEEL_CUDA_VERSION=${cuda_version} KEEL_ARCHITECTURES=${architectures})
if(KEEL_IMAGES)
  file(GLOB images CONFIGURE_DEPENDS ${KEEL_IMAGES}/*.fatbin)
  include(${KEEL_IMAGES}/compiled_for.cmake OPTIONAL)
else()
  keel_compile_kernels(images)
  file(CONFIGURE OUTPUT images/compiled_for.cmake CONTENT "set(compiled_for ${compiled_for})\n")
endif()
set_source_files_properties(native/runtime/plan/catalogue.cpp PROPERTIES COMPILE_DEFINITIONS "${compiled_for}")

add_custom_command(OUTPUT images.cpp
  COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/cmake/generate.py images.cpp ${images}
  DEPENDS ${images} cmake/generate.py VERBATIM)
add_library(keel_images STATIC images.cpp)
target_include_directories(keel_images PUBLIC native)
