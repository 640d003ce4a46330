add_library(expertd_reference STATIC batch.cc combine.cc dispatch.cc nvfp4.cc routing.cc)
target_include_directories(expertd_reference PUBLIC
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/client/include)
# A prefill batch has about 10^9 values to generate and check, so the loops must be vectorised.
target_compile_options(expertd_reference PRIVATE -O3 -fno-trapping-math)
target_link_libraries(expertd_reference PUBLIC absl::status absl::str_format absl::strings)
