// The objects of the library that stands in for libibverbs and libmlx5. It has one device, whose
// every context is a model NIC. The environment, read when a context is opened, sets it up:
//
//   EXPERTD_MLX5_MODEL_SEED=N             work in bursts, with random pauses
//   EXPERTD_MLX5_MODEL_FAIL=REQUEST,CODE  fail that request of each queue with that syndrome
//   EXPERTD_MLX5_MODEL_INFINIBAND=1       be an InfiniBand port, not a RoCE one
//   EXPERTD_MLX5_MODEL_PARTITION=N        be a virtual function: demand a GRH and that partition
//   EXPERTD_MLX5_MODEL_RAIL=N             reach only the NICs with the same number
//   EXPERTD_MLX5_MODEL_PATH_MTU=N         lose writes of more than N bytes
//   EXPERTD_MLX5_MODEL_LOSE=N             lose the first N datagrams that it sends
//   EXPERTD_MLX5_MODEL_BOND=N,CAN         be a bond of N ports, which takes an affinity if CAN is 1
#pragma once

#include <infiniband/mlx5dv.h>
#include <sys/eventfd.h>

#include <array>

#include "base/fd.h"
#include "tests/mlx5/model/nic.h"

namespace expertd::test::mlx5 {

constexpr uint32_t kDomainNumber = 0x1234;
constexpr uint32_t kEventQueue = 0x17;
constexpr uint32_t kRegisterPage = 0x85;
/// As on a real port, RoCE v1 comes before RoCE v2.
constexpr int kRoceV2Gid = 1;

/// The GID and the MAC of the NIC with an address.
std::array<uint8_t, 16> GidOf(uint16_t nic, bool ethernet);
std::array<uint8_t, 6> MacOf(uint16_t nic);

struct Context : ibv_context {
  static Context& Of(ibv_context* context) { return *static_cast<Context*>(context); }

  Context(const Behaviour& behaviour, bool is_ethernet)
      : ibv_context{}, nic(behaviour), ethernet(is_ethernet) {}

  Nic nic;
  const bool ethernet;
  uint32_t partition = 0;
  int datagrams_to_lose = 0;
  /// 0 if it is no bond.
  uint32_t bonded_ports = 0;
  uint32_t takes_affinity = 1;
  /// It never has an event.
  const Fd events{eventfd(0, EFD_CLOEXEC)};
  /// By number.
  std::map<uint32_t, std::span<std::byte>> memories;
  std::map<uint32_t, std::byte*> completion_queues;
  uint32_t last_number = 0x40;
};

struct AddressHandle : ibv_ah {
  mlx5_wqe_av vector;
  uint16_t nic;
};

}  // namespace expertd::test::mlx5

/// The port affinity of each queue pair that this process has connected, in order, or 0 for none. A
/// test looks it up with dlsym(), and uses it while no other thread connects.
extern "C" std::vector<int>* expertd_mlx5_model_affinities();
