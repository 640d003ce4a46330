#pragma once

#include <cstdlib>
#include <filesystem>

namespace expertd::test {

/// Whether CUDA processes that start now become clients of MPS. A client that faults or is killed
/// while it has a kernel running takes all others with it, so tests of faults must then skip.
inline bool UsesMps() {
  const char* pipes = std::getenv("CUDA_MPS_PIPE_DIRECTORY");
  return exists(std::filesystem::path(pipes != nullptr ? pipes : "/tmp/nvidia-mps") / "control");
}

}  // namespace expertd::test
