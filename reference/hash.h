#pragma once

#include <cstdint>
#include <initializer_list>

namespace expertd::reference {

/// A well-mixed function of a few numbers, the same on every platform.
constexpr uint64_t Hash(std::initializer_list<int64_t> values) {
  uint64_t state = 0;
  for (const int64_t value : values) {
    state += static_cast<uint64_t>(value) + 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    state ^= state >> 31;
  }
  return state;
}

/// Word `index` of the stream that `key` names. It is cheap enough to run for each value of a row.
constexpr uint32_t Noise(uint64_t key, uint32_t index) {
  uint32_t word = static_cast<uint32_t>(key) + index * 0x9e3779b9;
  word = (word ^ word >> 15 ^ static_cast<uint32_t>(key >> 32)) * 0x85ebca6b;
  return word ^ word >> 14;
}

}  // namespace expertd::reference
