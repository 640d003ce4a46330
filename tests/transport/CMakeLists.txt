add_library(transport_rig STATIC network.cc rig.cc unruly_nic.cc)
target_link_libraries(transport_rig PUBLIC expertd_transport)

add_executable(transport_bench bench.cc)
target_link_libraries(transport_bench PRIVATE transport_rig)

add_executable(transport_test
  choice_test.cc contract_test.cc fabric_test.cc gpu_test.cc links_test.cc proxy_test.cc)
target_link_libraries(transport_test PRIVATE transport_rig GTest::gmock_main)
target_compile_options(transport_test PRIVATE -Og)

# The stand-in for EFA and CXI, in a folder of its own under libfabric's name.
find_library(FABRIC_LIBRARY fabric REQUIRED)
set(model_folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/fabric_model)
add_library(expertd_fabric_stand_in MODULE fabric_model/model.cc)
target_include_directories(expertd_fabric_stand_in PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(expertd_fabric_stand_in PRIVATE EXPERTD_REAL_LIBFABRIC="${FABRIC_LIBRARY}")
target_link_libraries(expertd_fabric_stand_in PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(expertd_fabric_stand_in PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${model_folder} OUTPUT_NAME fabric SUFFIX .so.1)
add_dependencies(transport_test expertd_fabric_stand_in)

set(soft_roce ${PROJECT_SOURCE_DIR}/scripts/soft-roce)
add_test(NAME transport.tcp COMMAND transport_test --gtest_filter=-*rdma*:*odelled*:Gpu.*)
add_test(NAME transport.stand_in COMMAND transport_test --gtest_filter=*odelled*)
add_test(NAME transport.cuda COMMAND transport_test --gtest_filter=Gpu.*)
set_tests_properties(transport.cuda PROPERTIES
  LABELS "transport;cuda" RESOURCE_LOCK cuda SKIP_REGULAR_EXPRESSION "skipped: no GPU")
# The way rdma_fabric is left to be run by hand. On Soft-RoCE it needs FI_UNIVERSE_SIZE=16.
add_test(NAME transport.soft_roce
  COMMAND ${soft_roce} $<TARGET_FILE:transport_test> --gtest_filter=*rdma*-*rdma_fabric)
set_tests_properties(transport.tcp transport.stand_in transport.soft_roce PROPERTIES
  LABELS transport SKIP_RETURN_CODE 77)
# COST has CTest start it first.
set_tests_properties(transport.tcp PROPERTIES COST 60)
# The machine must have what those tests look for.
set_tests_properties(transport.soft_roce transport.stand_in PROPERTIES
  FAIL_REGULAR_EXPRESSION "skipped: not under")

# The operations suite on two daemons, with a network between them.
set(suite Operations.*/cpu_inline_doorbell:Faults.*/cpu_inline_doorbell)
add_test(NAME operations.namespaces
  COMMAND ${PROJECT_SOURCE_DIR}/scripts/in-namespaces 2 $<TARGET_FILE:operations_test>
    --gtest_filter=${suite})
set_tests_properties(operations.namespaces PROPERTIES
  ENVIRONMENT "EXPERTD_TEST_DAEMON_FLAGS=--transport fabric")

# The same over the stand-in, with both of a provider's NICs.
add_dependencies(operations_test expertd_fabric_stand_in)
foreach(provider efa cxi)
  add_test(NAME operations.${provider}_stand_in COMMAND operations_test --gtest_filter=${suite})
  set_tests_properties(operations.${provider}_stand_in PROPERTIES
    LABELS "operations;cluster" ENVIRONMENT
    "EXPERTD_TEST_NODES=2;EXPERTD_TEST_DAEMON_FLAGS=--transport fabric --fabric-provider ${provider} --fabric-nics 2")
endforeach()
set_tests_properties(transport.stand_in operations.efa_stand_in operations.cxi_stand_in PROPERTIES
  ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${model_folder})

# Emulation is slow, so it leaves out the tests of what is no transport's concern: the rows' layout,
# overlapping buffers, the engine's parking, refusals, and calls that stay on one rank.
set(left_out ExpandedLayout* Formats Shapes KernelsThat* Overlaps RandomOnOneRank Refusals Tally)
list(TRANSFORM left_out REPLACE "(.+)" "Operations.\\1/cpu_inline_doorbell")
list(JOIN left_out ":" left_out)
add_test(NAME operations.soft_roce
  COMMAND ${soft_roce} $<TARGET_FILE:operations_test> --gtest_filter=${suite}-${left_out})
# COST has CTest start it first. The script ends a machine sooner than TIMEOUT, and says why.
set_tests_properties(operations.soft_roce PROPERTIES
  COST 300 TIMEOUT 960 ENVIRONMENT
  "EXPERTD_TEST_NODES=2;EXPERTD_TEST_DAEMON_HOST=192.0.2.{};EXPERTD_TEST_DAEMON_FLAGS=--transport verbs")
set_tests_properties(operations.namespaces operations.soft_roce PROPERTIES
  LABELS "operations;cluster" SKIP_RETURN_CODE 77)
