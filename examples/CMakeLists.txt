add_executable(example_worker worker.cc)
target_link_libraries(example_worker PRIVATE expertd::cxx)
