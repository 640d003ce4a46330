add_library(expertd_admin STATIC
  activity.cc event_log.cc history.cc metrics.cc trace.cc trace_files.cc
  ../common/records_copy.cc scrape_visit.cc)
target_link_libraries(expertd_admin PUBLIC
  expertd_kernels expertd_messages ${PROMETHEUS_CORE})
