#pragma once

#include "daemon/transport/mlx5/commands.h"
#include "daemon/transport/mlx5/library.h"
#include "daemon/transport/mlx5/queue_memory.h"
#include "daemon/transport/verbs/queue_pair.h"

namespace expertd::mlx5 {

using verbs::Owned;

/// A reliable connection with no receive queue, and its collapsed completion queue.
struct QueuePair {
  Owned<mlx5dv_devx_obj> completions;
  Owned<mlx5dv_devx_obj> pair;
  uint32_t number;
};

/// Makes queues by firmware command, since verbs can neither put them in GPU memory nor collapse a
/// completion queue. The queues must be destroyed first, and the adapter and the memory last.
class Devx {
 public:
  /// Says why the NIC, or its driver, will not do.
  static absl::Status Check(const verbs::Adapter& adapter);
  static absl::StatusOr<Devx> Open(const verbs::Adapter& adapter, Backend& backend,
                                   const QueueMemory& memory);

  /// The page of the doorbell register.
  std::byte* page() const { return static_cast<std::byte*>(registers_->base_addr); }
  uint64_t doorbell_offset() const {
    return static_cast<std::byte*>(registers_->reg_addr) - page();
  }

  absl::StatusOr<QueuePair> Create(const QueueMemory::Places& places, uint32_t depth) const;
  /// On a bond, consecutive values of `turn` send through different ports.
  absl::Status Connect(const QueuePair& own, const verbs::Address& here,
                       const verbs::Address& there, uint32_t remote, uint8_t timeout_exponent,
                       int turn) const;

  /// The ports of the bond over which it spreads queue pairs, or 0 if it does not.
  int bonded_ports() const { return bonded_ports_; }

 private:
  Devx(const Library* library, const verbs::Adapter& adapter)
      : library_(library), adapter_(&adapter) {}

  int CountBondedPorts() const;
  absl::Status RegisterQueues(Backend& backend, const QueueMemory& memory);
  absl::StatusOr<Owned<mlx5dv_devx_obj>> Make(const FirmwareCommand& command, const char* what,
                                              uint32_t& number) const;
  absl::Status Change(const QueuePair& own, uint64_t opcode, FirmwareCommand command) const;
  absl::Status SetAddress(FirmwareCommand& command, const verbs::Address& there) const;

  const Library* library_;
  const verbs::Adapter* adapter_;
  uint32_t domain_number_ = 0;
  uint32_t event_queue_ = 0;
  int bonded_ports_ = 0;
  Owned<mlx5dv_devx_uar> registers_;
  Owned<mlx5dv_devx_umem> memory_;
};

}  // namespace expertd::mlx5
