#pragma once

#include "python/binding/outputs.h"

namespace expertd::binding {

/// Compares a caller's tally with its ids on the device. The dispatch then takes a copy of the ids,
/// in which one is out of range if any count differs.
class TallyCheck {
 public:
  TallyCheck(const Call& call, Arg tally, const expertd_dispatch_args& args) : call_(call) {
    if (tally == Py_None) return;
    if (!PyTuple_Check(tally) || PyTuple_Size(tally) != 3) Refuse("tally", tally, "a Tally");
    const auto read = [&](int index, const char* name, Type type, Extents shape) {
      return call.device.Require(call.device.Read(name, PyTuple_GetItem(tally, index)), type, shape)
          .data;
    };
    const int64_t ranks = call.member.info.ranks;
    args_ = {
        .size = sizeof args_,
        .stream = call.launch.stream,
        .tokens = args.tokens,
        .topk = args.shape.topk,
        .experts = args.shape.experts,
        .id_type = args.id_type,
        .ids = args.ids,
        .rank_counts = reinterpret_cast<int32_t*>(read(0, "rank_counts", Type::kInt32, {ranks})),
        .expert_counts = reinterpret_cast<int32_t*>(
            read(1, "expert_counts", Type::kInt32, {args.shape.experts})),
        .token_in_rank = reinterpret_cast<uint8_t*>(
            read(2, "token_in_rank", Type::kBool, {args.tokens, ranks}))};
  }

  /// The copy lies behind the handle, which spares an allocation.
  int64_t spare_bytes() const { return int64_t{sizeof(int64_t)} * args_.tokens * args_.topk; }

  void Run(const NewHandle& handle, expertd_dispatch_args& args) {
    if (args_.tokens == 0) return;
    args.ids = args_.checked_ids = handle.memory.data + handle.spare_at;
    Succeed(WithoutGil([this] { return expertd_tally(call_.member.group, &args_); }));
  }

 private:
  const Call& call_;
  expertd_tally_args args_{};
};

}  // namespace expertd::binding
