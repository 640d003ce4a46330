#include "client/fusion.h"

#include <cstring>
#include <utility>

#include "kernels/host/overlaps.h"

namespace expertd::client {

void Fusion::Offer(Backend& backend, const Command& send, Stream stream) {
  node_ = backend.LastCaptured(stream);
  if (!node_) return;
  receive_ = send;
  receive_.phase = Phase::kReceive;
}

std::optional<Fusion::Fused> Fusion::Take(Backend& backend, const View& view,
                                          const Command& command, Stream stream) {
  const std::optional<GraphNode> node = std::exchange(node_, std::nullopt);
  if (!node || std::memcmp(&command, &receive_, sizeof command) != 0 ||
      backend.LastCaptured(stream) != node) {
    return std::nullopt;
  }
  const std::optional<Command> whole = WholeOf(view, command);
  if (!whole) return std::nullopt;
  return Fused{*whole, *node};
}

}  // namespace expertd::client
