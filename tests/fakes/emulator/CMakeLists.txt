file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/native/kernels/*.cu)

# A library for each way in which the kernels are compiled. The fake driver loads the one for its card.
foreach(capability 90 75)
  if(capability EQUAL 75)
    list(FILTER sources EXCLUDE REGEX "/kernels/hopper/")
  endif()
  list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"  // NOLINT(bugprone-suspicious-include)\n" OUTPUT_VARIABLE lines)
  list(JOIN lines "" lines)
  file(CONFIGURE OUTPUT ${capability}/every_kernel.h CONTENT "${lines}")

  set(target keel_emulator_${capability})
  add_library(${target} MODULE kernels.cpp threads.cpp)
  target_include_directories(${target} BEFORE PRIVATE . ${CMAKE_CURRENT_BINARY_DIR}/${capability})
  target_compile_definitions(${target} PRIVATE __CUDA_ARCH__=${capability}0)
  # A fortified longjmp refuses to change stacks, and GCC would call a missing initialiser for `extern __shared__`.
  target_compile_options(${target} PRIVATE -O2 -march=native -fno-strict-aliasing -U_FORTIFY_SOURCE
    $<$<CXX_COMPILER_ID:GNU>:-fno-extern-tls-init> -Wno-sign-compare -Wno-missing-field-initializers)
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_gpu)
endforeach()
target_sources(keel_emulator_90 PRIVATE operator.cpp)
target_link_libraries(keel_emulator_90 PRIVATE keel_runtime)
