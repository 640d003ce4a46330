#include "tests/mlx5/model/nic.h"

#include <infiniband/mlx5dv.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

namespace expertd::test::mlx5 {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using Clock = std::chrono::steady_clock;

Nic::Nic(const Behaviour& behaviour)
    : behaviour_(behaviour),
      address_(1 + getpid() % 0xbfff),
      page_(static_cast<std::byte*>(
          mmap(nullptr, kPageBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
      events_(epoll_create1(EPOLL_CLOEXEC)),
      random_(behaviour.seed),
      packet_(Cable::kMaxPacketBytes),
      thread_([this] { Run(); }) {}

Nic::~Nic() {
  stopping_ = true;
  thread_.join();
  munmap(page_, kPageBytes);
}

std::unique_lock<std::mutex> Nic::Lock() {
  ++callers_;
  std::unique_lock lock(mutex_);
  --callers_;
  return lock;
}

uint32_t Nic::Register(void* start, uint64_t bytes, uint64_t address, unsigned access) {
  const auto lock = Lock();
  regions_[++last_key_] = {static_cast<std::byte*>(start), bytes, address, access, Bus::For(start)};
  return last_key_;
}

void Nic::Deregister(uint32_t key) {
  const auto lock = Lock();
  regions_.erase(key);
}

uint32_t Nic::CreatePair(const RingAddresses& rings) {
  const auto lock = Lock();
  // Not seeded: tests that run side by side share the namespace of sockets.
  std::random_device entropy;
  for (int attempt = 0; attempt < 8; ++attempt) {
    const uint32_t number = 1 + entropy() % 0xffffff;
    std::optional<Cable> cable = Cable::Open({address_, number}, rail());
    if (!cable) continue;
    epoll_event event{EPOLLIN, {.u32 = number}};
    epoll_ctl(events_.get(), EPOLL_CTL_ADD, cable->fd(), &event);
    pairs_.try_emplace(number, rings, number, *std::move(cable), regions_, behaviour_);
    return number;
  }
  return 0;
}

void Nic::Connect(uint32_t pair, Endpoint remote) {
  const auto lock = Lock();
  const auto neighbour = pairs_.find(remote.pair);
  if (remote.nic == address_ && neighbour != pairs_.end()) {
    pairs_.at(pair).SetNeighbour(&neighbour->second);
  } else {
    pairs_.at(pair).cable().Connect(remote);
  }
}

void Nic::DestroyPair(uint32_t pair) {
  const auto lock = Lock();
  for (auto& [number, other] : pairs_) {
    if (other.neighbour() == &pairs_.at(pair)) other.SetNeighbour(nullptr);
  }
  // A last doorbell may name the pair.
  ReadDoorbell();
  pairs_.erase(pair);
}

void Nic::Hold(bool held) {
  const auto lock = Lock();
  held_ = held;
}

/// Plain memory keeps only the last ring, so any ring makes the NIC read all records.
bool Nic::ReadDoorbell() {
  const uint64_t word = std::atomic_ref(*doorbell()).load(std::memory_order_acquire);
  if (word == std::exchange(last_doorbell_, word)) return false;
  mlx5_wqe_ctrl_seg control{};
  std::memcpy(&control, &word, sizeof word);
  const auto rung = pairs_.find(be32toh(control.qpn_ds) >> 8);
  if (rung == pairs_.end()) Violation("the doorbell names no queue pair");
  for (auto& [number, pair] : pairs_) pair.rings().ReadRecord();
  rung->second.rings().CheckDoorbell(be32toh(control.opmod_idx_opcode) >> 8);
  return true;
}

bool Nic::ReceivePackets() {
  std::array<epoll_event, 64> events{};
  const int count = epoll_wait(events_.get(), events.data(), events.size(), 0);
  for (int i = 0; i < count; ++i) {
    QueuePair& pair = pairs_.at(uint32_t{events[i].data.u32});
    for (int burst = 0; burst < 16; ++burst) {
      const std::span<const std::byte> packet = pair.cable().Receive(packet_);
      if (packet.empty()) break;
      pair.Receive(packet);
    }
  }
  return count > 0;
}

bool Nic::Step() {
  bool moved = ReadDoorbell();
  moved |= ReceivePackets();
  for (auto& [number, pair] : pairs_) {
    moved |= pair.Advance(behaviour_.seed == 0 ? 1024 : 1 + random_() % 48);
  }
  return moved;
}

void Nic::Run() {
  Clock::time_point last_work = Clock::now();
  Clock::time_point last_probe = last_work;
  while (!stopping_) {
    while (callers_ != 0) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    if (!held_ && Step()) last_work = Clock::now();
    const Clock::time_point now = Clock::now();
    if (now - last_probe > 50ms) {
      last_probe = now;
      for (auto& [number, pair] : pairs_) pair.Probe();
    }
    const bool pauses = behaviour_.seed != 0 && random_() % 64 == 0;
    const auto pause = std::chrono::microseconds(pauses ? random_() % 200 : 0);
    pollfd packets{held_ ? -1 : events_.get(), POLLIN};
    lock.unlock();

    // Nothing tells the thread of a doorbell, so it looks more rarely the longer it has been idle.
    const Clock::duration idle = now - last_work;
    if (pauses) {
      std::this_thread::sleep_for(pause);
    } else if (idle > 200us || (idle > 5us && behaviour_.seed != 0)) {
      // On a busy machine a thread that sleeps runs again much sooner than one that yields.
      const timespec limit{0, std::clamp<Clock::duration>(idle / 8, 10us, 2ms).count()};
      ppoll(&packets, 1, &limit, nullptr);
    } else if (idle > 5us) {
      std::this_thread::yield();
    }
  }
}

}  // namespace expertd::test::mlx5
