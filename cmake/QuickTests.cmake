# Most of the time that a test takes to compile goes into GoogleTest's and gRPC's headers, and into
# optimising their macros. So tests are barely optimised, and share precompiled headers.

find_package(GTest REQUIRED)

# A compiler cache takes precompiled headers only with settings such as those of scripts/common.sh.
if(NOT CMAKE_CXX_COMPILER_LAUNCHER AND NOT EXPERTD_SANITIZE)
  set(uncached ON)
endif()
option(EXPERTD_PRECOMPILE "Precompile the headers of the tests' libraries" ${uncached})

set(quick_options -Og)
if(EXPERTD_PRECOMPILE)
  # A precompiled header serves only code with the same addressing.
  list(APPEND quick_options -fPIC)
endif()
if(EXPERTD_WERROR)
  # At -Og, GCC can take the contents of a std::optional for uninitialized.
  list(APPEND quick_options -Wno-error=maybe-uninitialized)
endif()
set(quick_options "$<$<COMPILE_LANGUAGE:CXX>:${quick_options}>")
set(headers_plain <algorithm> <atomic> <filesystem> <fstream> <functional> <future> <optional>
  <random> <span> <thread> <absl/status/statusor.h> <absl/strings/str_cat.h>
  <absl/strings/str_format.h> <absl/time/clock.h> <gmock/gmock.h>)
set(headers_rpc ${headers_plain} <google/protobuf/extension_set.h>
  <google/protobuf/generated_message_reflection.h> <grpcpp/grpcpp.h>
  <grpcpp/impl/codegen/proto_utils.h>)
set(libraries_plain absl::base)
set(libraries_rpc gRPC::grpc++)

# Applies to the GoogleTest targets of the folders. KIND is plain, or rpc where most files use gRPC.
function(expertd_quick_tests kind)
  set(headers expertd_test_headers_${kind})
  if(EXPERTD_PRECOMPILE)
    file(CONFIGURE OUTPUT empty.cc CONTENT "")
    add_library(${headers} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
    target_link_libraries(${headers} PRIVATE GTest::gtest ${libraries_${kind}})
    target_compile_options(${headers} PRIVATE "${quick_options}")
    target_precompile_headers(${headers} PRIVATE ${headers_${kind}})
  endif()
  foreach(folder IN LISTS ARGN)
    get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
    foreach(target IN LISTS targets)
      get_target_property(libraries ${target} LINK_LIBRARIES)
      if(NOT libraries MATCHES "GTest::")
        continue()
      endif()
      target_compile_options(${target} PRIVATE "${quick_options}")
      if(EXPERTD_PRECOMPILE)
        target_compile_options(${target} PRIVATE
          "$<$<COMPILE_LANGUAGE:CXX>:-fpch-preprocess;-Wno-error=invalid-pch>")
        target_precompile_headers(${target} REUSE_FROM ${headers})
      endif()
    endforeach()
  endforeach()
endfunction()

# The tests of protocol/ instantiate the kernels themselves, so they are compiled as the product is.
get_directory_property(folders DIRECTORY tests SUBDIRECTORIES)
list(FILTER folders EXCLUDE REGEX "/(daemon|protocol)$")
expertd_quick_tests(plain ${folders})
expertd_quick_tests(rpc tests/daemon)
