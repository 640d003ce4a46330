#pragma once

#include "python/binding/call.h"

namespace expertd::binding {

/// What a Python Handle knows of its dispatch. Python keeps it as a tuple, in this order.
struct HandleForm {
  /// At which bytes the tables lie that follow the library's part in a handle's memory.
  struct Tables {
    int64_t source_tokens;
    int64_t source_counts;
    int64_t expert_counts;
    int64_t expert_ends;
    /// It is linear in `tokens` and in `room`, so that a tracer can work it out for symbols.
    int64_t bytes;
  };

  static HandleForm FromPython(Arg form);
  /// A Handle of this form over `memory`. `type` is that class, or one derived from it.
  Object ToHandle(const Object& memory, const Object& type) const;

  expertd_shape shape() const;
  /// `sizes` are the library's for this dispatch, at any capacity.
  Tables TablesFor(const expertd_sizes& sizes) const;
  /// The library's sizes for a handle with all of its room, in a group of `group_ranks`.
  expertd_sizes Sizes(int group_ranks) const;

  int32_t layout;
  int32_t hidden;
  int32_t experts;
  int32_t topk;
  int32_t max_tokens;
  int32_t ranks;
  int32_t local_experts;
  int32_t tokens;
  /// The rows that the memory has room for, and that the outputs have. In the expert layout both
  /// count those of one expert.
  int32_t room;
  int32_t capacity;
  /// 0 unless the dispatch has told where each expert's rows end.
  int32_t alignment;
  /// The tokens that have come, or -1 if the dispatch has not waited for its counts.
  int32_t received;
};

/// A Handle that a caller has given.
struct Handle {
  /// The kernel judges whose it is, so that all ranks fail together. It would read beyond a handle
  /// of a smaller group, so it gets one of the right size with that one's header alone.
  static Handle Read(const Call& call, Arg given);

  HandleForm form;
  Object memory;
  std::byte* data;
  /// Whether `memory` is such a copy, which PyTorch fills on the current stream.
  bool copied = false;
};

}  // namespace expertd::binding
