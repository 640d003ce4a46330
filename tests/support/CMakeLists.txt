add_library(expertd_test_support STATIC cluster.cc daemon.cc process.cc report.cc workers.cc)
target_link_libraries(expertd_test_support PUBLIC expertd_base GTest::gtest)

add_library(wall_clock_preload MODULE wall_clock_preload.cc)
# It is also loaded into programs that have no sanitizer, such as `sh`.
target_link_options(wall_clock_preload PRIVATE -fno-sanitize=all)
target_link_libraries(wall_clock_preload PRIVATE ${CMAKE_DL_LIBS})
target_sources(expertd_test_support PRIVATE log_pipe.cc wall_clock.cc)
set_source_files_properties(wall_clock.cc PROPERTIES
  COMPILE_DEFINITIONS WALL_CLOCK_LIBRARY="$<TARGET_FILE:wall_clock_preload>"
  SKIP_PRECOMPILE_HEADERS ON)
add_dependencies(expertd_test_support wall_clock_preload)
