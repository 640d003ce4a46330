#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "python/binding/tensors.h"

namespace expertd::binding {

using OrderPtr = std::shared_ptr<expertd_order>;

/// What a StreamOrder is in Python. Streams are cudaStream_t, unless they are objects.
class Order {
 public:
  explicit Order(Arg given) : device(given) {
    expertd_order* order = nullptr;
    Succeed(expertd_create_order(device.Uuid().c_str(), &order));
    shared = OrderPtr(order, expertd_destroy_order);
  }

  void Follow(void* stream) const {
    Succeed(WithoutGil([&] { return expertd_follow(shared.get(), stream); }));
  }
  /// `stream` also waits for `origin`.
  void Fork(void* stream, void* origin) const {
    Succeed(WithoutGil([&] { return expertd_fork(shared.get(), stream, origin); }));
  }

  /// The current torch.cuda.Stream, without the microseconds of a new object.
  const Object& CurrentStream() {
    Object& known = known_[device.StreamOf(Py_None)];
    if (!known) known = Get<"current_stream">(TorchCuda())(device.object());
    return known;
  }

  /// A torch.cuda.Stream of high priority, for calls that run beside the caller's work.
  const Object& SideStream() {
    if (side_) return side_;
    Object made = Get<"Stream">(TorchCuda())(device.object(), -1);
    void* const raw = ReadStream(made.get());
    // Another thread may have made one meanwhile.
    if (!side_) std::tie(side_, raw_side_) = std::pair(std::move(made), raw);
    return side_;
  }
  /// Its cudaStream_t, once it has been made.
  void* raw_side() const { return raw_side_; }

  const Device device;
  OrderPtr shared;

 private:
  std::map<void*, Object> known_;
  Object side_;
  void* raw_side_ = nullptr;
};

}  // namespace expertd::binding
