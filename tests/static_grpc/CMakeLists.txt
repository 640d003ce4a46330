# Links the wheel's static gRPC into a library with no code of ours, so that it can be tried in
# seconds against the archives of another distribution. scripts/check-debian13 does that.

cmake_minimum_required(VERSION 3.22)
project(static_grpc C CXX)

find_package(PkgConfig REQUIRED)
# gRPC's package would ask pkg-config for RE2, which takes 20 s over the files of Debian 13's Abseil.
add_library(re2::re2 INTERFACE IMPORTED)
target_link_libraries(re2::re2 INTERFACE re2)
set(re2_FOUND ON)
# The sysroot's protoc cannot run here, and nothing needs it.
set(Protobuf_PROTOC_EXECUTABLE "" CACHE FILEPATH "")
find_package(gRPC CONFIG REQUIRED)
include(../../cmake/StaticGrpc.cmake)

file(CONFIGURE OUTPUT empty.cc CONTENT "")
add_library(linked SHARED ${PROJECT_BINARY_DIR}/empty.cc)
# The compiler would take its own C and C++ libraries before those of the sysroot.
target_link_options(linked PRIVATE -L${CMAKE_SYSROOT}/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
target_link_libraries(expertd_static_grpc INTERFACE -l:libstdc++.so.6)
target_link_libraries(linked PRIVATE expertd_static_grpc)
# These reach all of gRPC's core, and through it OpenSSL.
target_link_options(linked PRIVATE
  LINKER:--require-defined=grpc_init,--require-defined=grpc_ssl_credentials_create)
