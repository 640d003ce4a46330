# Applies EXPERTD_SANITIZE to every target. A file that is left out keeps the command of an ordinary
# build, so a compiler cache supplies it.
#
# Most of the time goes into instrumenting the same templates for each file, so a target's files are
# compiled as one. If two of them define the same private name, rename one.

# Generated code, and what no test under a sanitizer is about.
set(left_out "\\.pb\\.cc$" "^cli/" "^examples/" "^daemon/flags\\.cc$"
  "^daemon/transport/(mlx5|verbs)/" "^tests/(fuzz|sanitizers)/" "_preload\\.cc$")
if(EXPERTD_SANITIZE STREQUAL thread)
  # Pure functions.
  list(APPEND left_out "^reference/")
endif()
list(JOIN left_out "|" left_out)
# These folders move the rows, and get -O1. All else gets -Og, which compiles as quickly as -O0.
set(optimised "^(kernels|reference|tests/(mlx5|protocol))$")

# A precompiled header serves only code with the same addressing.
# Instrumented code draws false warnings, and the ordinary build has judged the same files.
# The check of vptrs opens a pipe, so it reports sound objects in a process that has no descriptors.
set(sanitize_options -fsanitize=${EXPERTD_SANITIZE} -fno-sanitize=vptr -fno-sanitize-recover=all
  -g1 -fPIC -w)
set(prelude ${PROJECT_SOURCE_DIR}/tests/sanitizers/prelude.h)

# usage: add_sanitized_headers(NAME LEVEL [HEADER...])
function(add_sanitized_headers name level)
  file(CONFIGURE OUTPUT empty.cc CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
  target_compile_options(${name} PRIVATE ${sanitize_options} ${level})
  target_link_libraries(${name} PRIVATE absl::base)
  target_precompile_headers(${name} PRIVATE ${prelude} ${ARGN})
  set_target_properties(${name} PROPERTIES CXX_COMPILER_LAUNCHER "")
endfunction()

# Replaces those files of the target with one that includes them, and compiles it with `options`.
# CMake's UNITY_BUILD would give the joined files the same options as those that are left out.
function(join_sources target options sources)
  set(joined ${PROJECT_BINARY_DIR}/joined/${target}.cc)
  get_target_property(folder ${target} SOURCE_DIR)
  set(text)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder} NORMALIZE)
    string(APPEND text "#include \"${source}\"\n")
  endforeach()
  file(CONFIGURE OUTPUT ${joined} CONTENT "${text}")
  get_target_property(all ${target} SOURCES)
  list(REMOVE_ITEM all ${sources})
  set_property(TARGET ${target} PROPERTY SOURCES ${joined} ${all})
  set_property(SOURCE ${joined} TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS ${options})
endfunction()

function(sanitize_target target)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(libraries ${target} LINK_LIBRARIES)
  get_target_property(target_options ${target} COMPILE_OPTIONS)
  cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE name)
  set(level -Og)
  set(headers expertd_sanitized_headers)
  if(name MATCHES "${optimised}")
    set(level -O1)
    set(headers expertd_sanitized_optimised_headers)
  elseif(libraries MATCHES "GTest::")
    set(headers expertd_sanitized_test_headers)
  endif()

  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cc?$")
  set(instrumented OFF)
  set(plain_sources)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder} NORMALIZE OUTPUT_VARIABLE path)
    cmake_path(RELATIVE_PATH path BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE name)
    set(file SOURCE ${path} TARGET_DIRECTORY ${target})
    if(name MATCHES "${left_out}|\\.c$")
      set_property(${file} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
      continue()
    endif()
    set(instrumented ON)
    get_property(own ${file} PROPERTY COMPILE_OPTIONS)
    get_property(definitions ${file} PROPERTY COMPILE_DEFINITIONS)
    # GCC 12 crashes on a header that was precompiled with other options for arithmetic.
    if("${own};${target_options}" MATCHES "-math")
      set_property(${file} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
    elseif(NOT own AND NOT definitions)
      list(APPEND plain_sources ${source})
      continue()
    endif()
    set_property(${file} PROPERTY COMPILE_OPTIONS ${sanitize_options} ${level} ${own})
  endforeach()
  if(plain_sources)
    join_sources(${target} "${sanitize_options};${level}" "${plain_sources}")
  endif()

  if(instrumented)
    target_precompile_headers(${target} REUSE_FROM ${headers})
    get_target_property(launcher ${target} CXX_COMPILER_LAUNCHER)
    if(launcher)
      set_property(TARGET ${target} PROPERTY CXX_COMPILER_LAUNCHER
        ${PROJECT_SOURCE_DIR}/tests/sanitizers/skip-cache ${launcher} --)
    endif()
  endif()
  get_target_property(type ${target} TYPE)
  if(type STREQUAL EXECUTABLE)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:expertd_sanitizer_support>)
    if(EXPERTD_SANITIZE STREQUAL thread)
      target_link_options(${target} PRIVATE
        LINKER:--version-script=${PROJECT_SOURCE_DIR}/tests/sanitizers/hidden.map)
    endif()
  endif()
endfunction()

function(sanitize_folder folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    sanitize_target(${target})
  endforeach()
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(child IN LISTS children)
    sanitize_folder(${child})
  endforeach()
endfunction()

if(NOT EXPERTD_TESTS OR EXPERTD_PRECOMPILE)
  message(FATAL_ERROR "EXPERTD_SANITIZE needs EXPERTD_TESTS=ON and EXPERTD_PRECOMPILE=OFF")
endif()
set(test_headers <future> <random> <gmock/gmock.h>)
add_sanitized_headers(expertd_sanitized_headers -Og)
add_sanitized_headers(expertd_sanitized_test_headers -Og ${test_headers})
add_sanitized_headers(expertd_sanitized_optimised_headers -O1 ${test_headers})
target_link_libraries(expertd_sanitized_test_headers PRIVATE GTest::gtest)
target_link_libraries(expertd_sanitized_optimised_headers PRIVATE GTest::gtest)
get_directory_property(folders SUBDIRECTORIES)
foreach(folder IN LISTS folders)
  sanitize_folder(${folder})
endforeach()
