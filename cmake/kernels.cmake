# The library keel_images: every native/kernels/**/*.cu as a compressed fat binary, behind runtime/images.h.
set(KEEL_CUDA_ARCHITECTURES "80;86;89;90;120" CACHE STRING "Architectures to compile for; 80 adds PTX, 90 adds Hopper")
set(KEEL_NVCC_FLAGS "" CACHE STRING "More flags for nvcc")
set(KEEL_IMAGES "" CACHE PATH "The images folder of another build, to embed instead of compiling the kernels")

find_program(KEEL_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin REQUIRED)
file(REAL_PATH ${KEEL_NVCC} nvcc)
cmake_path(GET nvcc PARENT_PATH nvcc_folder)
find_path(KEEL_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include NO_CMAKE_FIND_ROOT_PATH REQUIRED)
add_library(keel_cuda_headers INTERFACE)
target_include_directories(keel_cuda_headers SYSTEM INTERFACE ${KEEL_CUDA_INCLUDE})

function(keel_compile_kernels result)
  separate_arguments(flags NATIVE_COMMAND "${KEEL_NVCC_FLAGS}")
  if(MSVC)
    list(APPEND flags -ccbin ${CMAKE_CXX_COMPILER} -Xcompiler=/Zc:preprocessor)
  endif()
  list(TRANSFORM KEEL_CUDA_ARCHITECTURES REPLACE "(.+)" "-gencode=arch=compute_\\1,code=sm_\\1" OUTPUT_VARIABLE portable)
  if(80 IN_LIST KEEL_CUDA_ARCHITECTURES)
    list(APPEND portable -gencode=arch=compute_80,code=compute_80)
  endif()
  if(90 IN_LIST KEEL_CUDA_ARCHITECTURES)
    set(hopper -gencode=arch=compute_90a,code=sm_90a)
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
    add_custom_command(OUTPUT ${image}
      COMMAND ${KEEL_NVCC} -std=c++20 -O3 --fatbin -Xfatbin=-compress-all ${targets} ${flags}
              -I${PROJECT_SOURCE_DIR}/native -MD -MF ${image}.d -o ${image} ${source}
      DEPENDS ${source} DEPFILE ${image}.d COMMENT "Compiling the kernels of ${stem}" VERBATIM)
    list(APPEND compiled ${image})
  endforeach()
  set(${result} ${compiled} PARENT_SCOPE)
endfunction()

if(KEEL_IMAGES)
  file(GLOB images CONFIGURE_DEPENDS ${KEEL_IMAGES}/*.fatbin)
else()
  keel_compile_kernels(images)
endif()

add_custom_command(OUTPUT images.cpp
  COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/cmake/generate.py images.cpp ${images}
  DEPENDS ${images} cmake/generate.py VERBATIM)
add_library(keel_images STATIC images.cpp)
target_include_directories(keel_images PUBLIC native)
