# Names all the missing system packages at once. Otherwise the first find_package() to fail would
# name one file of one package.

find_package(absl QUIET)
find_package(CLI11 QUIET)
find_package(OpenSSL QUIET COMPONENTS Crypto)
find_package(PkgConfig QUIET)
find_package(Protobuf QUIET)
find_package(spdlog QUIET)
find_package(tomlplusplus QUIET)
# Not through its CMake package, which also asks for libcurl.
find_library(PROMETHEUS_CORE prometheus-cpp-core)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin)
# Not through pkg-config, which takes many seconds over gRPC's dependencies.
find_path(GRPC_HEADERS grpcpp/grpcpp.h)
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
need(libgrpc++-dev GRPC_HEADERS)
need(libibverbs-dev VERBS_HEADERS)
need(libprotobuf-dev Protobuf_FOUND)
need(libspdlog-dev spdlog_FOUND)
need(libssl-dev OPENSSL_FOUND)
need(libtomlplusplus-dev tomlplusplus_FOUND)
need(pkg-config PKG_CONFIG_FOUND)
need(prometheus-cpp-dev PROMETHEUS_CORE)
need(protobuf-compiler Protobuf_PROTOC_EXECUTABLE)
need(protobuf-compiler-grpc GRPC_CPP_PLUGIN)
if(missing)
  message(FATAL_ERROR
    "expertd needs system packages that are missing. On Debian 12, Ubuntu 24.04 or later, run:\n"
    "  apt-get install${missing}\n")
endif()
