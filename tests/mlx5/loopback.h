#pragma once

#include "kernels/host/backend.h"
#include "kernels/net/mlx5_queue.h"
#include "tests/mlx5/model/nic.h"

namespace expertd::test::mlx5 {

/// A send queue in a backend's memory, which a model NIC connects to itself.
class Loopback {
 public:
  static absl::StatusOr<std::unique_ptr<Loopback>> Open(Backend& backend, uint32_t depth,
                                                        const Behaviour& behaviour = {});
  ~Loopback();

  Nic& nic() { return nic_; }
  /// At the backend's address.
  expertd::mlx5::SendQueue& queue() const { return shared().queue; }
  const expertd::mlx5::Completion& completion() const { return shared().completion; }

  /// Opens the words to all access.
  expertd::mlx5::Address Register(std::span<uint64_t> words);

 private:
  struct Shared {
    expertd::mlx5::Request slots[expertd::mlx5::kMaxSlots];
    expertd::mlx5::Completion completion;
    uint64_t record;
    expertd::mlx5::SendQueue queue;
  };

  explicit Loopback(const Behaviour& behaviour) : nic_(behaviour) {}
  Shared& shared() const { return *At<Shared>(memory_.get(), 0); }

  Nic nic_;
  Mapping memory_;
  Mapping page_;
  uint32_t pair_ = 0;
};

}  // namespace expertd::test::mlx5
