# A user's project, which knows expertd only as an installed package.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C)

set(EXAMPLE "" CACHE FILEPATH "A C++ worker to build too")
find_package(expertd 0.1 REQUIRED)
if(NOT EXISTS ${expertd_PROTO_DIR}/expertd/v1/worker.proto)
  message(FATAL_ERROR "worker.proto is not under ${expertd_PROTO_DIR}")
endif()

add_executable(ping ping.c)
set_target_properties(ping PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(ping PRIVATE -Wall -Wextra -Wpedantic -Werror)
target_link_libraries(ping PRIVATE expertd::client)

if(EXAMPLE)
  enable_language(CXX)
  add_executable(worker ${EXAMPLE})
  target_compile_features(worker PRIVATE cxx_std_20)
  target_link_libraries(worker PRIVATE expertd::cxx)
endif()
