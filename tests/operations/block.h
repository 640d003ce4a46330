#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tests/operations/rank.h"

namespace expertd::test {

/// What outputs and guards hold before an operation: neither -1 nor NaN, which operations write.
constexpr uint8_t kPoison = 0xa5;
/// What the unused parts of inputs hold: NaN in every format.
constexpr uint8_t kUnread = 0xff;

/// All buffers of one operation, side by side between guard bytes, with an image on the host. One
/// copy each way moves them all, which matters where ranks take turns on a GPU.
class Block {
 public:
  /// With `tight`, a buffer has the alignment that it asks for and no more.
  Block(Rank& rank, int lane, bool tight) : rank_(rank), lane_(lane), tight_(tight) {}

  /// Reserves a buffer, which is an input if `field` points to const. Place() sets `field`, to null
  /// if `bytes` is 0.
  template <class T>
  void Add(std::string_view name, T*& field, uint64_t bytes, uint64_t alignment) {
    Reserve({name, 0, bytes, std::is_const_v<T>,
             [&field](void* address) { field = static_cast<T*>(address); }},
            alignment);
  }
  absl::Status Place(Memory memory);

  /// The whole block, once it is placed.
  std::span<std::byte> memory() const { return {memory_.get(), image_.size()}; }
  /// For people: which buffer an offset lies in, and where.
  std::string Describe(uint64_t offset) const;

  /// Poisons the whole image.
  void Reset();
  /// The place in the image of an address in the block; null for null.
  uint8_t* Staged(const void* address);
  template <class T>
  void Stage(const void* address, const std::vector<T>& values) {
    std::copy_n(reinterpret_cast<const uint8_t*>(values.data()), values.size() * sizeof(T),
                Staged(address));
  }
  absl::Status Upload();
  /// Overwrites the buffer at `address`, if it is in the block, in the order of the lane's stream.
  absl::Status Clobber(const void* address);

  /// Reads the block back. Fails if anything but an output has changed.
  absl::Status Download();
  /// What Download() found at an address in the block; null for null.
  template <class T>
  const T* Found(const T* address) const {
    if (address == nullptr) return nullptr;
    return static_cast<const T*>(static_cast<const void*>(found_.data() + Offset(address)));
  }

 private:
  struct Part {
    std::string_view name;
    uint64_t offset;
    uint64_t bytes;
    bool input;
    std::function<void(void*)> set_field;
  };

  void Reserve(Part part, uint64_t alignment);
  uint64_t Offset(const void* address) const;
  bool Changed(uint64_t begin, uint64_t end) const;

  Rank& rank_;
  const int lane_;
  const bool tight_;
  std::vector<Part> parts_;
  uint64_t end_ = 0;
  Mapping memory_;
  std::vector<uint8_t> image_;
  std::vector<uint8_t> found_;
};

}  // namespace expertd::test
