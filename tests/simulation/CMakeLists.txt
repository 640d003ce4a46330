add_library(expertd_simulation OBJECT
  audit.cc cluster.cc daemon.cc faults.cc kernels.cc main.cc network.cc world.cc)
target_link_libraries(expertd_simulation PUBLIC expertd_machines absl::flags_parse)
add_executable(simulate)
target_link_libraries(simulate PRIVATE expertd_simulation)

function(add_simulation name program)
  add_test(NAME simulation.${name} COMMAND ${program} ${ARGN})
  set_tests_properties(simulation.${name} PROPERTIES LABELS simulation TIMEOUT 600)
endfunction()

add_simulation(small simulate --faults 5000)
add_simulation(large simulate --faults 100 --daemons 16 --episodes 5)
add_simulation(scale simulate --scale --daemons 128)

# The simulation must fail with `violation` once `safeguard` gives way to `instead` in a copy of one
# of the machines' files. That copy comes before the library in the link.
function(add_mutant name file safeguard instead violation)
  set(original ${PROJECT_SOURCE_DIR}/daemon/supervisor/machines/${file})
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  add_custom_command(OUTPUT ${copy} DEPENDS ${original} mutate.cmake VERBATIM
    COMMAND ${CMAKE_COMMAND} -Doriginal=${original} -Dcopy=${copy} -Dsafeguard=${safeguard}
            -Dinstead=${instead} -P ${CMAKE_CURRENT_SOURCE_DIR}/mutate.cmake)
  add_executable(simulate_${name} ${copy})
  target_compile_options(simulate_${name} PRIVATE -O0 -w)
  target_link_libraries(simulate_${name} PRIVATE expertd_simulation)
  add_simulation(${name} simulate_${name} --faults 20000 ${ARGN})
  set_tests_properties(simulation.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${violation}")
endfunction()

set(fails "seed [0-9]+, after [0-9]+ faults")
add_mutant(without_weighing partition.cc "!rift.by_them && !rift.by_us" true "${fails}")
add_mutant(without_chains blame.cc "LongestWait(state, peer) == nullptr &&" "true ||" "${fails}")
add_mutant(without_bystanders blame.cc "stop->rank != peer" false "${fails}")
add_mutant(without_own_numbers epochs.cc "- 1 - state.own_site()" "- 1" "${fails}")
add_mutant(without_write_offs group_machine.cc "state_.WriteOff(rank)" "(void)0" "${fails}")
add_mutant(without_meeting meeting.cc "HasAddress(state.stage(other))"
  "state.stage(other) <= v1::STAGE_PREPARED || HasAddress(state.stage(other))" "${fails}")
add_mutant(without_hub group_state.cc "owed_to_hub_ = owed_to_[" "owed_to_all_ = owed_to_["
  "grows faster" --scale --daemons 128)
