#include <bit>

#include "python/binding/exact.h"
#include "python/binding/operations.h"
#include "python/binding/outputs.h"
#include "python/binding/split.h"
#include "python/binding/tally_check.h"

namespace expertd::binding {
namespace {

expertd_dispatch_args ArgsFor(expertd_layout layout, const Tensor& ids, Arg experts,
                              Arg max_tokens) {
  return {.size = sizeof(expertd_dispatch_args),
          .shape = {.layout = layout,
                    .experts = ReadCount("experts", experts),
                    .topk = Narrow(ids.shape[1]),
                    .max_tokens = ReadCount("max_tokens", max_tokens)},
          .tokens = Narrow(ids.shape[0]),
          .ids = ids.data,
          .id_type = IdTypeOf(ids)};
}

/// 0 for None, with which the token layout does not tell where each expert's rows end.
int32_t ReadAlignment(Arg alignment) {
  return alignment == Py_None ? 0 : Narrow(ReadInteger("alignment", alignment, 1, INT32_MAX));
}

expertd_padding ReadPadding(Arg padding) {
  return static_cast<expertd_padding>(ReadChoice<"none", "zero", "zero_all">("padding", padding));
}

/// The arguments of Dispatch() that both of its ways need.
struct Request {
  Call& call;
  const Payload& payload;
  expertd_dispatch_args& args;
  TallyCheck& tally;
  bool has_weights;
};

/// Whether every routing fits so many rows.
bool AlwaysFits(const Member& member, const expertd_dispatch_args& args, int64_t capacity) {
  const int64_t tokens = int64_t{member.info.ranks} * args.shape.max_tokens;
  if (tokens == 0) return false;
  if (args.shape.layout == EXPERTD_LAYOUT_TOKEN) return capacity >= tokens;
  const int64_t experts = SizesOf(member, args).local_experts;
  return capacity >=
         tokens * std::min<int64_t>(args.shape.topk, experts) + (args.alignment - 1) * experts;
}

Object DispatchWithin(const Request& request, int64_t capacity, const Tensor& out) {
  auto& [call, payload, args, tally, has_weights] = request;
  // The library would fill the rows that align the columns, and the caller would never see those.
  const int64_t room = Delivery::RoomFor(payload, capacity);
  if (room != capacity && !AlwaysFits(call.member, args, capacity)) {
    Refuse("capacity", ToPython(capacity).get(),
           "a multiple of 4 for the scale layout aligned_column");
  }
  args.capacity = Narrow(room);
  Allocation allocation(call.device);
  NewHandle handle(allocation, call, args, SizesOf(call.member, args), room, tally.spare_bytes());
  Delivery delivery(allocation, call, payload, capacity, out, true, has_weights, args);
  delivery.Make(allocation, call, args);
  handle.form.capacity = Narrow(capacity);
  handle.GiveTo(args);
  Object result = delivery.ToResult({}, handle.ToHandle());
  call.AwaitTorch();
  tally.Run(handle, args);
  try {
    call.Run(expertd_dispatch, args);
  } catch (...) {
    // The tally's kernel may have yet to write to it.
    call.RecordUse(handle.memory.tensor);
    throw;
  }
  return result;
}

/// Storage for a small dispatch's outputs, which is allocated while its counts are on their way.
/// From then on all ranks wait for this host, and a tensor over storage takes a fifth of the time.
class LikelyOutputs {
 public:
  explicit LikelyOutputs(const Device& device) : allocation_(device) {}

  /// The guess is a little more than the last dispatch has received.
  void Reserve(const Request& request, const expertd_sizes& sizes) {
    constexpr int64_t kMostBytes = 32 << 20;
    constexpr int64_t kLeastRowBytes = 128;
    const int64_t last = request.call.member.last_received;
    const int64_t rows = last + last / 4 + kSpareRows;
    const int64_t bytes = rows * std::max<int64_t>(sizes.row_bytes, kLeastRowBytes);
    if (request.args.shape.layout != EXPERTD_LAYOUT_TOKEN || bytes > kMostBytes) return;
    const Delivery unmade(allocation_, request.call, request.payload, rows, {"out", Py_None}, true,
                          request.has_weights, request.args);
    if (allocation_.Reserve()) rows_ = rows;
  }

  /// Gives the storage to a list of the outputs alone, unless it is too small or half of it spare.
  bool OfferTo(Allocation& outputs, int64_t rows) const {
    const bool suits = rows <= rows_ && rows_ <= 2 * rows + kSpareRows;
    if (suits) outputs.TakeStoragesOf(allocation_);
    return suits;
  }

 private:
  static constexpr int64_t kSpareRows = 16;

  Allocation allocation_;
  int64_t rows_ = -1;
};

Object DispatchExactly(const Request& request, Arg choose_stream) {
  Call& call = request.call;
  expertd_dispatch_args& args = request.args;
  const expertd_sizes sizes = SizesOf(call.member, args);
  const bool by_token = args.shape.layout == EXPERTD_LAYOUT_TOKEN;

  // The first handle has room for what is likely to come, in sizes that recur.
  const int64_t likely = int64_t{std::min(call.member.info.ranks, args.shape.topk)} * args.tokens;
  const uint64_t room = std::bit_ceil<uint64_t>(std::max(likely, call.member.last_received) + 1);
  Allocation before(call.device);
  NewHandle first(before, call, args, sizes, by_token ? Narrow(static_cast<int64_t>(room)) : 0,
                  request.tally.spare_bytes());
  before.Make();
  args.handle = args.alignment == 0 ? first.memory.data : nullptr;
  call.AwaitTorch();
  request.tally.Run(first, args);

  LikelyOutputs likely_outputs(call.device);
  const auto choose = [choose_stream] {
    return choose_stream == Py_None || IsTrue(Object::Share(choose_stream)().get());
  };
  std::optional<Exact> counted;
  try {
    counted.emplace(call, args, sizes.local_experts, [&] {
      if (choose()) likely_outputs.Reserve(request, sizes);
    });
  } catch (...) {
    call.RecordUse(first.memory.tensor);
    throw;
  }
  Exact& exact = *counted;
  std::optional<Delivery> delivery;
  std::optional<NewHandle> handle;
  exact.End(args, [&] {
    const int64_t rows = Delivery::RoomFor(request.payload, exact.counts.rows);
    const bool fits = rows <= first.form.room;
    Allocation after(call.device);
    if (!fits || !likely_outputs.OfferTo(after, rows)) choose();
    fits ? handle.emplace(first) : handle.emplace(after, call, args, sizes, rows);
    delivery.emplace(after, call, request.payload, exact.counts.rows, Tensor{"out", Py_None}, true,
                     request.has_weights, args);
    delivery->Make(after, call, args);
    if (!fits) call.RecordUse(first.memory.tensor);
    handle->form.capacity = Narrow(delivery->capacity);
    call.member.last_received = handle->form.received = exact.counts.tokens;
    handle->GiveTo(args);
    call.AwaitTorch();
  });
  return delivery->ToResult(exact.ExpertCounts(), handle->ToHandle());
}

}  // namespace

Object DispatchByExpertOnly(const OnlyFor* only, Member& member, Arg x, Arg ids, Arg experts,
                            Arg max_tokens, Arg scales, Arg cast, Arg scale_layout, Arg split,
                            Arg lane, Arg sms, Arg stream) {
  Call call(member, lane, sms, stream);
  expertd_dispatch_args args =
      ArgsFor(EXPERTD_LAYOUT_EXPERT, call.device.ReadIds(ids), experts, max_tokens);
  const Payload payload(call, x, scales, cast, scale_layout, args);
  if (only != nullptr && !only->Admits(args.shape)) return {};
  if (payload.aligns_columns()) Refuse("scale_layout", scale_layout, "another in this layout");
  const expertd_sizes sizes = SizesOf(member, args);
  Allocation allocation(call.device);
  Output rows, row_scales, missing, counts;
  payload.AddRows(allocation, rows, sizes, EXPERTD_LAYOUT_EXPERT);
  payload.AddScales(allocation, row_scales, sizes);
  call.AddMissing(allocation, missing);
  NewHandle handle(allocation, call, args, sizes, sizes.rows);
  allocation.AddPart(counts, handle.tables.expert_counts, Type::kInt32, {sizes.local_experts});
  allocation.Make();
  handle.GiveTo(args);
  args.out = rows.data;
  args.out_scales = row_scales.data;
  args.missing = missing.as<int32_t>();
  call.AwaitTorch();
  Object receive;
  if (IsTrue(split)) {
    receive = Split(call, args,
                    {x, scales, ids, rows.tensor.get(), row_scales.tensor.get(),
                     handle.memory.tensor.get(), missing.tensor.get()},
                    true);
  } else {
    call.Run(expertd_dispatch, args);
  }
  const Object& type = only != nullptr ? only->handle_type : Package::Get().handle;
  Object fields = Tuple(rows.tensor, row_scales.tensor, counts.tensor,
                        handle.form.ToHandle(handle.memory.tensor, type), receive);
  return only != nullptr ? fields : NewResult(Package::Get().expert_rows, fields, missing.tensor);
}

Object Dispatch(Member& member, Arg layout, Arg x, Arg ids, Arg experts, Arg max_tokens,
                Arg weights, Arg scales, Arg cast, Arg scale_layout, Arg alignment, Arg padding,
                Arg capacity, Arg out_given, Arg tally_given, Arg choose_stream, Arg lane, Arg sms,
                Arg stream) {
  Call call(member, lane, sms, stream);
  expertd_dispatch_args args =
      ArgsFor(ReadLayout(layout), call.device.ReadIds(ids), experts, max_tokens);
  const bool by_token = args.shape.layout == EXPERTD_LAYOUT_TOKEN;
  const Payload payload(call, x, scales, cast, scale_layout, args);
  const Tensor factors =
      call.device.ReadOptional("weights", weights, Type::kFloat32, {args.tokens, args.shape.topk});
  args.weights = reinterpret_cast<const float*>(call.WithoutGradients(factors).data);
  args.alignment = ReadAlignment(alignment);
  if (!by_token && args.alignment == 0) Refuse("alignment", alignment, "an integer");
  args.padding = ReadPadding(padding);
  const Tensor out = call.WithoutGradients(call.device.Read("out", out_given));
  if (!out.absent() && payload.aligns_columns()) {
    Refuse("scale_layout", scale_layout, "another where `out` is given");
  }
  TallyCheck tally(call, tally_given, args);
  const Request request{call, payload, args, tally, !factors.absent()};

  if (capacity != Py_None) return DispatchWithin(request, ReadCount("capacity", capacity), out);
  if (!out.absent()) return DispatchWithin(request, Narrow(out.shape[0]), out);
  if (member.info.policy != EXPERTD_POLICY_MASK) return DispatchExactly(request, choose_stream);
  // Counts would not outlast the loss of a rank.
  if (!by_token) Refuse("capacity", capacity, "given under the policy mask");
  if (args.shape.max_tokens == 0) Refuse("max_tokens", max_tokens, "given under the policy mask");
  return DispatchWithin(request, Narrow(int64_t{member.info.ranks} * args.shape.max_tokens), out);
}

Object Redispatch(Member& member, Arg layout, Arg x, Arg handle_given, Arg weights, Arg scales,
                  Arg cast, Arg scale_layout, Arg padding, Arg id_type, Arg lane, Arg sms,
                  Arg stream) {
  Call call(member, lane, sms, stream);
  const Handle handle = Handle::Read(call, handle_given);
  const HandleForm& form = handle.form;
  if (form.layout != ReadLayout(layout)) {
    Refuse("handle", "of another layout",
           ReadLayout(layout) == EXPERTD_LAYOUT_TOKEN ? "from dispatch" : "from dispatch_expanded");
  }
  const bool long_ids = id_type == DtypeOf(Type::kInt64).get();
  if (id_type != Py_None && !long_ids && id_type != DtypeOf(Type::kInt32).get()) {
    Refuse("id_type", id_type, "None, torch.int32 or torch.int64");
  }
  expertd_dispatch_args args{.size = sizeof args,
                             .shape = form.shape(),
                             .tokens = form.tokens,
                             .id_type = long_ids ? EXPERTD_IDS_INT64 : EXPERTD_IDS_INT32,
                             .reuse_handle = 1,
                             .handle = handle.data,
                             .alignment = form.alignment,
                             .padding = ReadPadding(padding)};
  const Payload payload(call, x, scales, cast, scale_layout, args);
  const Tensor factors =
      call.device.ReadOptional("weights", weights, Type::kFloat32, {form.tokens, form.topk});
  args.weights = reinterpret_cast<const float*>(call.WithoutGradients(factors).data);
  Allocation allocation(call.device);
  Delivery delivery(allocation, call, payload, form.capacity, {"out", Py_None}, id_type != Py_None,
                    !factors.absent(), args);
  delivery.Make(allocation, call, args);
  Object result = delivery.ToResult({}, Object::Share(handle_given));
  call.AwaitTorch(handle.copied);
  call.Run(expertd_dispatch, args);
  return result;
}

Object Count(Member& member, Arg layout, Arg ids, Arg experts, Arg max_tokens, Arg hidden,
             Arg alignment, Arg lane, Arg sms, Arg stream) {
  const Call call(member, lane, sms, stream);
  expertd_dispatch_args args =
      ArgsFor(ReadLayout(layout), call.device.ReadIds(ids), experts, max_tokens);
  args.shape.hidden = ReadCount("hidden", hidden);
  args.alignment = ReadAlignment(alignment);
  const expertd_sizes sizes = SizesOf(member, args);
  Exact exact(call, args, sizes.local_experts, [] {});
  exact.EndWithoutDispatch();
  return NewResult(Package::Get().counts, Tuple(exact.counts.rows, exact.ExpertCounts()));
}

}  // namespace expertd::binding
