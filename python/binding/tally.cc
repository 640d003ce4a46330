#include "python/binding/allocation.h"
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
  // Parts of one storage need one allocation, and one event if another stream has used them.
  const int64_t experts_at = RoundUp(tokens * ranks, kTensorAlignment);
  const int64_t ranks_at = experts_at + RoundUp(experts * kWord, kTensorAlignment);
  const int64_t bytes = ranks_at + ranks * kWord;
  const auto [slab, start] = stream == Py_None ? Slab::Piece() : member.slab.Take(device, bytes);
  Allocation allocation(device);
  if (slab != nullptr) allocation.TakeStoragesOf(*slab);
  Output by_rank, by_expert, in_rank;
  allocation.AddStorage(start + bytes);
  allocation.AddPart(by_rank, start + ranks_at, Type::kInt32, {ranks});
  allocation.AddPart(by_expert, start + experts_at, Type::kInt32, {experts});
  allocation.AddPart(in_rank, start, Type::kBool, {tokens, ranks});
  allocation.Make();
  const expertd_tally_args args{.size = sizeof args,
                                .stream = device.StreamOf(stream),
                                .tokens = Narrow(tokens),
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
