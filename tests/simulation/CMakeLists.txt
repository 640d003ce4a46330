add_library(expertd_simulation OBJECT
  audit.cc cluster.cc daemon.cc faults.cc kernels.cc main.cc network.cc world.cc)
target_link_libraries(expertd_simulation PUBLIC expertd_machines absl::flags_parse)
add_executable(simulate)
target_link_libraries(simulate PRIVATE expertd_simulation)
