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
  // The three results are parts of one allocation. These are their places in it, in bytes.
  const int64_t by_expert = RoundUp(kWord * ranks, kTensorAlignment);
  const int64_t in_rank = RoundUp(by_expert + kWord * experts, kTensorAlignment);
  const Output words =
      device.Allocate(Type::kInt32, {RoundUp(in_rank + tokens * ranks, kWord) / kWord});
  const expertd_tally_args args{.size = sizeof args,
                                .stream = device.StreamOf(stream),
                                .tokens = Narrow(tokens),
                                .topk = Narrow(ids.shape[1]),
                                .experts = Narrow(experts),
                                .id_type = IdTypeOf(ids),
                                .ids = ids.data,
                                .rank_counts = words.as<int32_t>(),
                                .expert_counts = words.as<int32_t>() + by_expert / kWord,
                                .token_in_rank = words.as<uint8_t>() + in_rank};
  device.AwaitTorch(stream, args.stream);
  Succeed(WithoutGil([&] { return expertd_tally(member.group, &args); }));
  const Output flags{Get<"view">(words.tensor)(DtypeOf(Type::kBool))};
  return NewResult(Package::Get().tally,
                   Tuple(words.Part(0, {ranks}), words.Part(by_expert / kWord, {experts}),
                         flags.Part(in_rank, {tokens, ranks})));
}

}  // namespace expertd::binding
