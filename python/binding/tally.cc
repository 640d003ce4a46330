#include "python/binding/operations.h"
#include "python/binding/package.h"

namespace expertd::binding {

Object Tally(Member& member, Arg ids_given, Arg experts_given, Arg stream) {
  member.RequireOpen();
  const Device& device = member.device;
  const Tensor ids = device.ReadIds(ids_given);
  const int64_t experts = ReadInteger("experts", experts_given, 1, EXPERTD_MAX_EXPERTS);
  const int64_t tokens = ids.shape[0];
  const int64_t ranks = member.info.ranks;
  // The three results are aligned parts of one allocation. These are their places in it, in words.
  constexpr int64_t kAlignment = kTensorAlignment / kWord;
  const int64_t by_expert = RoundUp(tokens * ranks, kTensorAlignment) / kWord;
  const int64_t by_rank = by_expert + RoundUp(experts, kAlignment);
  const Output words = device.Allocate(Type::kInt32, {by_rank + ranks});
  const expertd_tally_args args{.size = sizeof args,
                                .stream = device.StreamOf(stream),
                                .tokens = Narrow(tokens),
                                .topk = Narrow(ids.shape[1]),
                                .experts = Narrow(experts),
                                .id_type = IdTypeOf(ids),
                                .ids = ids.data,
                                .rank_counts = words.as<int32_t>() + by_rank,
                                .expert_counts = words.as<int32_t>() + by_expert,
                                .token_in_rank = words.as<uint8_t>()};
  device.AwaitTorch(stream, args.stream);
  Succeed(WithoutGil([&] { return expertd_tally(member.group, &args); }));
  // One call makes all parts, each with a version of its own, in the time that one view takes.
  const Object parts = Get<"unsafe_split_with_sizes">(words.tensor)(
      Tuple(by_expert, experts, by_rank - by_expert - experts, ranks));
  const auto part = [&](int index) { return PyTuple_GetItem(parts.get(), index); };
  const Object flags = Get<"view">(part(0))(DtypeOf(Type::kBool));
  Get<"as_strided_">(flags)(Tuple(tokens, ranks), Tuple(ranks, 1));
  return NewResult(Package::Get().tally, Tuple(part(3), part(1), flags));
}

}  // namespace expertd::binding
