# Only scripts/fuzz builds these. Each compiles the code that it tries, so that it is instrumented.
set(launcher ${CMAKE_CURRENT_SOURCE_DIR}/with-clang clang++-14)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)

function(add_fuzzer name)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.cc ${ARGN})
  set_target_properties(${name} PROPERTIES
    CXX_COMPILER_LAUNCHER "${launcher}" CXX_LINKER_LAUNCHER "${launcher}")
  target_compile_options(${name} PRIVATE ${sanitizers} -O1 -gline-tables-only -Wno-unknown-pragmas)
  target_link_options(${name} PRIVATE ${sanitizers})
  target_link_libraries(${name} PRIVATE expertd_base)
endfunction()

add_fuzzer(command_fuzzer kernels/host/commands.cc kernels/host/failures.cc proto/convert.cc)
target_link_libraries(command_fuzzer PRIVATE expertd_messages)
add_fuzzer(fd_socket_fuzzer daemon/supervisor/rpc/fd_request.cc daemon/supervisor/callers/fd_tokens.cc
  daemon/common/secret.cc proto/fd_socket.cc proto/trust.cc proto/unix_socket.cc)
