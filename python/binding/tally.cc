#include "python/binding/operations.h"
#include "python/binding/package.h"

namespace expertd::binding {

Object Tally(Member& member, Arg ids_given, Arg experts_given, Arg stream) {
  member.RequireOpen();
  const Device& device = member.device;
  const Tensor ids = device.ReadIds(ids_given);
  const int64_t experts = ReadInteger("experts", experts_given, 1, EXPERTD_MAX_EXPERTS);
  const Output by_rank = device.Allocate(Type::kInt32, {member.info.ranks});
  const Output by_expert = device.Allocate(Type::kInt32, {experts});
  const Output in_rank = device.Allocate(Type::kBool, {ids.shape[0], member.info.ranks});
  const expertd_tally_args args{.size = sizeof args,
                                .stream = device.StreamOf(stream),
                                .tokens = Narrow(ids.shape[0]),
                                .topk = Narrow(ids.shape[1]),
                                .experts = Narrow(experts),
                                .id_type = IdTypeOf(ids),
                                .ids = ids.data,
                                .rank_counts = by_rank.as<int32_t>(),
                                .expert_counts = by_expert.as<int32_t>(),
                                .token_in_rank = in_rank.as<uint8_t>()};
  device.AwaitTorch(stream, args.stream);
  Succeed(WithoutGil([&] { return expertd_tally(member.group, &args); }));
  return NewResult(Package::Get().tally, Tuple(by_rank.tensor, by_expert.tensor, in_rank.tensor));
}

}  // namespace expertd::binding
