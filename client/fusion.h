#pragma once

#include <optional>

#include "kernels/host/backend.h"

namespace expertd::client {

/// Finds the split calls of a lane whose halves a CUDA graph captures with nothing in between.
///
/// vLLM and SGLang ask for receive hooks, and call them at once unless they overlap two batches.
/// One kernel then does the same work sooner: it saves a launch, and a combine can wait for its
/// owners' weights and send fewer rows. Each rank decides for itself, since the protocol lets a
/// fused call meet a split one. Outside a capture, nothing tells what a stream has been given.
class Fusion {
 public:
  struct Fused {
    Command whole;
    /// The kernel of its send half.
    GraphNode node;
  };

  /// Notes a send half that has just been queued.
  void Offer(Backend& backend, const Command& send, Stream stream);
  /// Every command of the lane must pass here before it is queued. Gives the fused call that is to
  /// stand for it, if it is the receive half that directly follows the offered send half.
  std::optional<Fused> Take(Backend& backend, const View& view, const Command& command,
                            Stream stream);

 private:
  std::optional<GraphNode> node_;
  /// The receive half that matches the send half in `node_`.
  Command receive_{};
};

}  // namespace expertd::client
