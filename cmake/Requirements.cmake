# Names all the missing system packages at once. Otherwise the first find_package() to fail would
# name one file of one package.

find_package(absl QUIET)
find_package(CLI11 QUIET)
find_package(OpenSSL QUIET COMPONENTS Crypto)
find_package(PkgConfig QUIET)
find_package(spdlog QUIET)
find_package(tomlplusplus QUIET)
# Not through its CMake package, which also asks for libcurl.
find_library(PROMETHEUS_CORE prometheus-cpp-core)
find_program(PROTOC protoc)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin)
# gRPC's package is an error without the plugin. It also finds the Protobuf that it was built with.
if(GRPC_CPP_PLUGIN)
  find_package(gRPC CONFIG QUIET)
endif()
find_path(FABRIC_HEADERS rdma/fabric.h)
find_path(VERBS_HEADERS infiniband/verbs.h)

set(missing "")
macro(need package variable)
  if(NOT ${variable})
    string(APPEND missing " ${package}")
  endif()
endmacro()
need(libabsl-dev absl_FOUND)
need(libcli11-dev CLI11_FOUND)
need(libfabric-dev FABRIC_HEADERS)
need(libgrpc++-dev gRPC_FOUND)
need(libibverbs-dev VERBS_HEADERS)
need(libprotobuf-dev Protobuf_FOUND)
need(libspdlog-dev spdlog_FOUND)
need(libssl-dev OPENSSL_FOUND)
need(libtomlplusplus-dev tomlplusplus_FOUND)
need(pkg-config PKG_CONFIG_FOUND)
need(prometheus-cpp-dev PROMETHEUS_CORE)
need(protobuf-compiler PROTOC)
need(protobuf-compiler-grpc GRPC_CPP_PLUGIN)
if(missing)
  message(FATAL_ERROR
    "expertd needs system packages that are missing. On Debian 12, Ubuntu 24.04 or later, run:\n"
    "  apt-get install${missing}\n")
endif()

# The two ends of each range are what CI builds with: Debian 12's release, and conda-forge's.
function(check_version package oldest newest)
  set(version ${${package}_VERSION})
  if(version VERSION_LESS oldest)
    message(FATAL_ERROR "expertd needs ${package} ${oldest} or later, and this is ${version}")
  elseif(version VERSION_GREATER newest)
    message(WARNING "expertd is tested with ${package} up to ${newest}, and this is ${version}")
  endif()
endfunction()
check_version(absl 20220623 20260526)
check_version(gRPC 1.51 1.83.1)
check_version(Protobuf 3.21 35.1)

# Abseil has since deprecated Mutex::Lock() and MutexLock(&mutex), and the older releases in the range
# have none of their successors. So no spelling of a lock is free of warnings in both.
if(absl_VERSION VERSION_GREATER_EQUAL 20250814)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-deprecated-declarations>)
endif()
