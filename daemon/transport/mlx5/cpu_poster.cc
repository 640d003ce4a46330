#include "daemon/transport/mlx5/poster.h"
#include "kernels/cpu/run_across_nodes.h"

namespace expertd::mlx5 {
namespace {

class Threads : public Poster {
 public:
  absl::StatusOr<Mapping> MapRegisters(void* page, uint64_t) override {
    return Mapping(static_cast<std::byte*>(page), [](std::byte*) {});
  }

  absl::Status Launch(const Port& port, const View& view, const Service& service, int,
                      Stream) override {
    cpu::ServeAcrossNodes(view, service, port);
    return absl::OkStatus();
  }

  absl::Status Flush(const Port& port, int ranks, uint64_t limit_ns, int* late, Stream) override {
    cpu::Team team(nullptr);
    *late = port.Flush(team, ranks, limit_ns);
    return absl::OkStatus();
  }

  absl::Status Greet(const Port& port, int ranks, const Greeting& greeting, Stream) override {
    mlx5::Greet(port, ranks, greeting);
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Poster> CpuPoster() { return std::make_unique<Threads>(); }

}  // namespace expertd::mlx5
