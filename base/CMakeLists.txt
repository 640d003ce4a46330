add_library(expertd_base INTERFACE)
target_include_directories(expertd_base INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(expertd_base INTERFACE
  EXPERTD_VERSION="${PROJECT_VERSION}" EXPERTD_CUDA=$<BOOL:${EXPERTD_CUDA}>)
target_link_libraries(expertd_base INTERFACE
  absl::cleanup absl::hash absl::status absl::statusor absl::str_format absl::strings absl::synchronization
  absl::time Threads::Threads)

# As an object, since nothing refers to it and the linker would leave it in an archive.
add_library(expertd_mutex_checks OBJECT mutex_checks.cc)
target_compile_definitions(expertd_mutex_checks PRIVATE EXPERTD_TESTS=$<BOOL:${EXPERTD_TESTS}>)
target_link_libraries(expertd_mutex_checks PRIVATE absl::synchronization)
target_link_libraries(expertd_base INTERFACE $<TARGET_OBJECTS:expertd_mutex_checks>)
