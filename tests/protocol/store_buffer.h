#pragma once

#include <random>
#include <thread>
#include <vector>

#include "kernels/abi/unit.h"

namespace expertd::test {

/// Holds back one thread's stores of units, and lets them out late and in any order, as a GPU may.
class StoreBuffer {
 public:
  explicit StoreBuffer(uint64_t seed)
      : random_(seed ^ seed >> 32), max_held_(size_t{1} << 3 * (random_() % 4)) {}

  void Put(Unit& to, Unit unit) {
    held_.push_back({&to, unit});
    if (held_.size() > max_held_) LetOneOut();
  }

  /// Returns whether any was held.
  bool LetSomeOut() {
    if (held_.empty()) return false;
    for (size_t count = 1 + random_() % held_.size(); count > 0; --count) LetOneOut();
    std::this_thread::yield();
    return true;
  }

  void Drain() {
    while (!held_.empty()) LetOneOut();
  }

 private:
  struct Store {
    Unit* to;
    Unit unit;
  };

  void LetOneOut() {
    std::swap(held_[random_() % held_.size()], held_.back());
    StoreUnit(*held_.back().to, held_.back().unit);
    held_.pop_back();
    if (random_() % 256 == 0) std::this_thread::yield();
  }

  std::mt19937_64 random_;
  const size_t max_held_;
  std::vector<Store> held_;
};

}  // namespace expertd::test
