find_package(GTest REQUIRED)
include(GoogleTest)

add_subdirectory(support)
add_subdirectory(protocol)
add_subdirectory(operations)
add_subdirectory(daemon)
add_subdirectory(client)
add_subdirectory(cli)
