#pragma once

#include <atomic>
#include <mutex>
#include <random>
#include <thread>

#include "tests/mlx5/model/queue_pair.h"

namespace expertd::test::mlx5 {

/// A model of an mlx5 NIC: a thread that watches a doorbell register, reads send queues, moves
/// their bytes to the NICs of this or other processes, and overwrites completion entries.
class Nic {
 public:
  static constexpr size_t kPageBytes = 4096;

  explicit Nic(const Behaviour& behaviour = {});
  ~Nic();

  /// Its LID, from which its GID and MAC follow.
  uint16_t address() const { return address_; }
  int rail() const { return behaviour_.rail; }
  /// The page that holds the doorbell register.
  std::byte* page() const { return page_; }
  uint64_t* doorbell() const { return reinterpret_cast<uint64_t*>(page_ + kPageBytes / 2); }

  /// Returns the key.
  uint32_t Register(void* start, uint64_t bytes, uint64_t address, unsigned access);
  void Deregister(uint32_t key);

  /// Returns its number, or 0 if the process has no descriptor left.
  uint32_t CreatePair(const RingAddresses& rings);
  void Connect(uint32_t pair, Endpoint remote);
  void DestroyPair(uint32_t pair);

  /// A NIC that is held does nothing, as if the network were congested.
  void Hold(bool held);

 private:
  void Run();
  bool Step();
  bool ReadDoorbell();
  bool ReceivePackets();

  const Behaviour behaviour_;
  const uint16_t address_;
  std::byte* const page_;
  const Fd events_;

  std::mutex mutex_;
  std::mt19937_64 random_;
  Regions regions_;
  uint32_t last_key_ = 0x1000;
  std::map<uint32_t, QueuePair> pairs_;
  uint64_t last_doorbell_ = 0;
  std::vector<std::byte> packet_;
  bool held_ = false;

  /// Callers that want the mutex, to which the thread gives way.
  std::atomic<int> callers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;

  std::unique_lock<std::mutex> Lock();
};

}  // namespace expertd::test::mlx5
