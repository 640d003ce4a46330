# Only the image has this program, and the Dockerfile compiles it. The tests of pods run this copy.
add_executable(with-ipc-lock ${PROJECT_SOURCE_DIR}/deploy/image/with_ipc_lock.cc)
