#include "python/binding/slab.h"

namespace expertd::binding {
namespace {

constexpr int64_t kSlabBytes = 128 << 10;
constexpr int64_t kMostPieceBytes = kSlabBytes / 8;

/// The default stream cannot be captured.
bool IsCaptured(void* current) {
  return current != nullptr &&
         IsTrue(CallMethod<"is_current_stream_capturing">(TorchCuda().get()).get());
}

}  // namespace

Slab::Piece Slab::Take(const Device& device, int64_t bytes) {
  void* const stream = device.StreamOf(Py_None);
  // A graph goes on writing to its outputs after they are freed, so they must be in its own pool.
  if (bytes > kMostPieceBytes || IsCaptured(stream)) return {};
  // A caller may have resized the storage of an earlier output.
  if (next_.storage == nullptr || stream != stream_ || next_.offset + bytes > kSlabBytes ||
      next_.storage->ReservedAddress() != address_) {
    const auto storage = std::make_shared<Allocation>(device);
    storage->AddStorage(kSlabBytes);
    if (!storage->Reserve()) return {};
    stream_ = stream;
    address_ = storage->ReservedAddress();
    next_ = {storage, 0};
  }
  return {next_.storage,
          std::exchange(next_.offset, RoundUp(next_.offset + bytes, kTensorAlignment))};
}

}  // namespace expertd::binding
