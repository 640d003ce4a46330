# cmake/Sanitizers.cmake links this into every program. Other builds have it only for clang-tidy.
add_library(expertd_sanitizer_support OBJECT EXCLUDE_FROM_ALL options.cc)
if(NOT EXPERTD_SANITIZE OR EXPERTD_SANITIZE STREQUAL thread)
  target_sources(expertd_sanitizer_support PRIVATE abseil_locks.cc)
endif()
target_link_libraries(expertd_sanitizer_support PRIVATE absl::status absl::synchronization)
