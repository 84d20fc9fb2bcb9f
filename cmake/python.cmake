# What an extension module is built against. Each setting defaults to the interpreter's own; a cross build gives them.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

function(keel_python_setting name expression)
  if(NOT DEFINED ${name})
    execute_process(
      COMMAND ${Python_EXECUTABLE} -X utf8 -c
              "import sys, sysconfig; from importlib.util import find_spec; print(${expression})"
      OUTPUT_VARIABLE value OUTPUT_STRIP_TRAILING_WHITESPACE ENCODING UTF-8 RESULT_VARIABLE failed ERROR_QUIET)
    if(failed)
      message(FATAL_ERROR "${Python_EXECUTABLE} gives no ${name}. Install torch and pybind11, or run install.py.")
    endif()
    cmake_path(SET value NORMALIZE "${value}")
    set(${name} "${value}" PARENT_SCOPE)
  endif()
endfunction()

keel_python_setting(KEEL_MODULE_SUFFIX "sysconfig.get_config_var('EXT_SUFFIX')")
keel_python_setting(KEEL_PYTHON_INCLUDE "sysconfig.get_path('include')")
keel_python_setting(KEEL_PYBIND11_INCLUDE "find_spec('pybind11').submodule_search_locations[0] + '/include'")
keel_python_setting(KEEL_TORCH_INCLUDE "find_spec('torch').submodule_search_locations[0] + '/include'")

add_library(keel_python INTERFACE)
target_include_directories(keel_python SYSTEM INTERFACE
  ${KEEL_PYTHON_INCLUDE} ${KEEL_PYBIND11_INCLUDE} ${KEEL_TORCH_INCLUDE})
# An identity of our own keeps pybind11 from sharing its internals with torch's copy, which changes with each update.
target_compile_definitions(keel_python INTERFACE PYBIND11_COMPILER_TYPE="keel")
if(WIN32)
  keel_python_setting(KEEL_PYTHON_LIBRARY "sys.base_prefix + '/libs/python%d%d.lib' % sys.version_info[:2]")
  target_link_libraries(keel_python INTERFACE ${KEEL_PYTHON_LIBRARY})
endif()

# keel_add_module(<name> <folder> <sources>...): the Python module <name>, written to <folder>.
function(keel_add_module name folder)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE keel_python)
  # The empty generator expression keeps Visual Studio from adding a folder for the configuration.
  set_target_properties(${name} PROPERTIES
    PREFIX "" SUFFIX ${KEEL_MODULE_SUFFIX} LIBRARY_OUTPUT_DIRECTORY "${folder}$<0:>")
endfunction()
