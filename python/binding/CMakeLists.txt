# The module expertd._binding. It uses Python's stable ABI and links neither Python nor PyTorch, so
# one build serves every version of both.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
# Debian's DLPack is too old for the exchange interface, and this package has the present header.
find_path(dlpack dlpack/dlpack.h PATH_SUFFIXES tvm_ffi/include HINTS ${Python_SITEARCH}
  REQUIRED NO_CACHE NO_CMAKE_SYSTEM_PATH)

add_library(expertd_binding MODULE
  allocation.cc call.cc combine.cc dispatch.cc errors.cc event.cc handle.cc member.cc module.cc
  package.cc payload.cc shortcut.cc sizes.cc slab.cc split.cc tally.cc tensors.cc turn.cc waits.cc)
target_compile_definitions(expertd_binding PRIVATE Py_LIMITED_API=0x030A0000)
target_include_directories(expertd_binding PRIVATE
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/client/include)
target_include_directories(expertd_binding SYSTEM PRIVATE ${dlpack})
target_link_libraries(expertd_binding PRIVATE Python::Module Threads::Threads ${CMAKE_DL_LIBS})
# An eager call runs little code twice, so its time goes into jumps and into fetching instructions.
target_compile_options(expertd_binding PRIVATE -fno-plt)
target_link_options(expertd_binding PRIVATE LINKER:--strip-all)
set_target_properties(expertd_binding PROPERTIES
  PREFIX ""
  OUTPUT_NAME _binding
  SUFFIX .abi3.so
  INTERPROCEDURAL_OPTIMIZATION ON
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN/_native/lib)
