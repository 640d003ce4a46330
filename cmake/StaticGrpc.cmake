# Defines expertd_static_grpc, which links gRPC from its archives. Abseil, Protobuf and RE2 stay
# shared, since Debian's archives of them are not position-independent.

# What OpenSSL itself needs differs between releases: Debian 13's needs zlib and zstd.
pkg_check_modules(SSL REQUIRED libssl)

set(archives "")
foreach(name grpc++ grpc gpr address_sorting upb cares z ${SSL_STATIC_LIBRARIES})
  unset(archive)
  find_library(archive lib${name}.a HINTS ${SSL_STATIC_LIBRARY_DIRS} NO_CACHE)
  if(NOT archive)
    message(FATAL_ERROR "The wheel links gRPC statically, and lib${name}.a is missing. On Debian or "
      "Ubuntu, run:\n  apt-get install libgrpc++-dev libc-ares-dev libssl-dev libzstd-dev zlib1g-dev\n")
  endif()
  list(APPEND archives ${archive})
endforeach()
get_target_property(below_grpc gRPC::grpc INTERFACE_LINK_LIBRARIES)
get_target_property(below_gpr gRPC::gpr INTERFACE_LINK_LIBRARIES)
set(shared protobuf::libprotobuf ${below_grpc} ${below_gpr})
list(FILTER shared INCLUDE REGEX "^(absl|protobuf|re2)::")

add_library(expertd_static_grpc INTERFACE)
target_link_libraries(expertd_static_grpc INTERFACE
  -Wl,--start-group ${archives} -Wl,--end-group ${shared})
target_link_options(expertd_static_grpc INTERFACE
  LINKER:--exclude-libs,ALL,--as-needed,--gc-sections,--no-undefined)
