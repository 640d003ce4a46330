#include <bit>

#include "python/binding/handle.h"
#include "python/binding/operations.h"
#include "python/binding/package.h"
#include "python/binding/payload.h"

namespace expertd::binding {
namespace {

/// Scales are words, so columns of this many rows start at multiples of 16 bytes.
constexpr int64_t kColumnMultiple = 4;

int64_t RoundUp(int64_t number, int64_t multiple) {
  return (number + multiple - 1) / multiple * multiple;
}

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
  return static_cast<expertd_padding>(ReadChoice("padding", padding, {"none", "zero", "zero_all"}));
}

/// This also refuses a shape that is out of range, before anything is allocated for it.
expertd_sizes SizesOf(const Member& member, const expertd_dispatch_args& args) {
  expertd_sizes sizes{.size = sizeof sizes};
  Succeed(expertd_get_sizes(&args, member.info.rank, member.info.ranks, &sizes));
  return sizes;
}

/// The handle that a dispatch is about to fill.
struct NewHandle {
  /// The memory has `spare` bytes more, at an address that suits any ids.
  NewHandle(const Call& call, const expertd_dispatch_args& args, const expertd_sizes& sizes,
            int64_t room, int64_t spare = 0)
      : form{.layout = args.shape.layout,
             .hidden = args.shape.hidden,
             .experts = args.shape.experts,
             .topk = args.shape.topk,
             .max_tokens = args.shape.max_tokens,
             .ranks = call.member.info.ranks,
             .local_experts = sizes.local_experts,
             .tokens = args.tokens,
             .room = Narrow(room),
             .capacity = Narrow(room),
             .alignment = args.alignment,
             .received = -1},
        tables(form.TablesFor(sizes)),
        spare_at(spare == 0 ? tables.bytes : RoundUp(tables.bytes, sizeof(int64_t))),
        memory(call.device.Allocate(Type::kUint8, {spare_at + spare})) {}

  void GiveTo(expertd_dispatch_args& args) const {
    const auto table = [this](int64_t at) { return reinterpret_cast<int32_t*>(memory.data + at); };
    args.handle = memory.data;
    args.out_tokens = table(tables.source_tokens);
    args.source_counts = table(tables.source_counts);
    args.expert_counts = table(tables.expert_counts);
    args.expert_ends = form.alignment == 0 ? nullptr : table(tables.expert_ends);
  }

  Object ToHandle() const { return form.ToHandle(memory.tensor); }

  HandleForm form;
  HandleForm::Tables tables;
  int64_t spare_at;
  Output memory;
};

/// The outputs of a dispatch in the token layout or the expanded one.
struct Delivery {
  /// Allocates for `capacity` rows, and enters the outputs in `args`. `out` may be absent.
  Delivery(const Call& call, const Payload& payload, int64_t capacity, const Tensor& out,
           bool has_ids, bool has_weights, expertd_dispatch_args& args)
      : by_token(args.shape.layout == EXPERTD_LAYOUT_TOKEN),
        capacity(capacity),
        room(RoomFor(payload, capacity)) {
    args.capacity = Narrow(room);
    const expertd_sizes sizes = SizesOf(call.member, args);
    const int64_t topk = args.shape.topk;
    x = out.absent() ? payload.NewRows(sizes, args.shape.layout) : payload.GivenRows(out, sizes);
    scales = payload.NewScales(sizes);
    if (has_ids && by_token) {
      const Type type = args.id_type == EXPERTD_IDS_INT64 ? Type::kInt64 : Type::kInt32;
      ids = call.device.Allocate(type, {room, topk});
    }
    if (has_weights) {
      weights = by_token ? call.device.Allocate(Type::kFloat32, {room, topk})
                         : call.device.Allocate(Type::kFloat32, {room});
    }
    missing = call.NewMissing();
    args.out = x.data;
    args.out_scales = scales.data;
    args.out_ids = ids.data;
    args.out_weights = weights.as<float>();
    args.missing = missing.as<int32_t>();
    args.whole_weights = by_token && call.member.options.whole_weights;
    if (room != capacity) CutToCapacity();
  }

  static int64_t RoomFor(const Payload& payload, int64_t capacity) {
    return payload.aligns_columns() ? RoundUp(capacity, kColumnMultiple) : capacity;
  }

  void CutToCapacity() const {
    for (const Output* output : {&x, &scales, &ids, &weights}) {
      if (!output->tensor) continue;
      const Object shape = Object::Own(PySequence_List(Get<"shape">(output->tensor).get()));
      PyList_SetItem(shape.get(), 0, ToPython(capacity).release());
      Get<"as_strided_">(output->tensor)(shape, Get<"stride">(output->tensor)());
    }
  }

  Object ToResult(const Object& counts, const Object& handle) const {
    if (!by_token) {
      const Object fields = Tuple(x.tensor, scales.tensor, weights.tensor, counts, handle);
      return NewResult(Package::Get().expanded_rows, fields, missing.tensor);
    }
    const Object fields =
        Tuple(x.tensor, scales.tensor, ids.tensor, weights.tensor, counts, handle);
    return NewResult(Package::Get().token_rows, fields, missing.tensor);
  }

  bool by_token;
  int64_t capacity;
  /// The rows that the library writes to.
  int64_t room;
  Output x, scales, ids, weights, missing;
};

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

/// A dispatch that trades its counts first. Unless it is ended, its lane stays in step all the
/// same.
class Exact {
 public:
  Exact(const Call& call, expertd_dispatch_args args, int local_experts)
      : member_(call.member),
        lane_(call.launch.lane),
        stream_(call.launch.stream),
        expert_counts_(local_experts) {
    args.launch = call.launch;
    member_.Queue([&] { return expertd_begin_exact(member_.group, &args); });
    constexpr int64_t kWaitUs = std::chrono::microseconds(kSignalCheck).count();
    const auto await = [this] {
      return expertd_await_counts(member_.group, lane_, kWaitUs, &counts, expert_counts_.data());
    };
    for (Succeed(WithoutGil(await)); counts.landed == 0; Succeed(WithoutGil(await))) {
      if (PyErr_CheckSignals() != 0) Interrupted(Raised());
    }
  }

  Object ExpertCounts() const {
    return Object::Own(PySequence_List(ToPython(std::span(expert_counts_)).get()));
  }

  /// Runs `prepare`, which allocates the outputs and enters them in `args`, and then the dispatch.
  /// All ranks wait for this host's way from the counts to the launch.
  template <class Prepare>
  void End(const expertd_dispatch_args& args, Prepare prepare) {
    try {
      prepare();
    } catch (const Raised& raised) {
      // Ctrl-C must not wait for the peers to be in step.
      if (!raised.Is(PyExc_Exception)) Interrupted(raised);
      GiveUp();
      throw;
    } catch (const Failure&) {
      GiveUp();
      throw;
    }
    try {
      member_.Queue([&] { return expertd_end_exact(member_.group, lane_, &args); });
      Succeed(expertd_check_lane(member_.group, lane_));
    } catch (const Failure&) {
      ForgetFailures();
      throw;
    }
  }

  /// For a caller that makes its dispatch in a call of its own.
  void EndWithoutDispatch() {
    try {
      Succeed(expertd_check_lane(member_.group, lane_));
    } catch (const Failure&) {
      // On a GPU the failure may be that of an earlier call, on this rank alone.
      GiveUp();
      throw;
    }
  }

  expertd_counts counts{};

 private:
  [[noreturn]] void Interrupted(const Raised& raised) {
    member_.Abandon();
    throw Raised(raised);
  }

  void GiveUp() {
    member_.Queue([this] {
      expertd_end_exact(member_.group, lane_, nullptr);
      return EXPERTD_OK;
    });
    ForgetFailures();
  }

  /// A call that raises has had its say, and its later commands must not be reported again.
  void ForgetFailures() {
    try {
      member_.Quiet(stream_, lane_);
    } catch (const Failure&) {
      return;
    }
  }

  Member& member_;
  const int lane_;
  void* const stream_;
  std::vector<int32_t> expert_counts_;
};

/// The arguments of Dispatch() that both of its ways need.
struct Request {
  Call& call;
  const Payload& payload;
  expertd_dispatch_args& args;
  TallyCheck& tally;
  bool has_weights;
};

Object DispatchWithin(const Request& request, int64_t capacity, const Tensor& out) {
  auto& [call, payload, args, tally, has_weights] = request;
  const Delivery delivery(call, payload, capacity, out, true, has_weights, args);
  NewHandle handle(call, args, SizesOf(call.member, args), delivery.room, tally.spare_bytes());
  handle.form.capacity = Narrow(capacity);
  handle.GiveTo(args);
  Object result = delivery.ToResult({}, handle.ToHandle());
  call.AwaitTorch();
  tally.Run(handle, args);
  call.Run(expertd_dispatch, args);
  return result;
}

Object DispatchExactly(const Request& request) {
  Call& call = request.call;
  expertd_dispatch_args& args = request.args;
  const expertd_sizes sizes = SizesOf(call.member, args);
  const bool by_token = args.shape.layout == EXPERTD_LAYOUT_TOKEN;

  // The first handle has room for what is likely to come, in sizes that recur.
  const int64_t likely = int64_t{std::min(call.member.info.ranks, args.shape.topk)} * args.tokens;
  const uint64_t room = std::bit_ceil<uint64_t>(std::max(likely, call.member.last_received) + 1);
  const NewHandle first(call, args, sizes, by_token ? Narrow(static_cast<int64_t>(room)) : 0,
                        request.tally.spare_bytes());
  args.handle = args.alignment == 0 ? first.memory.data : nullptr;
  call.AwaitTorch();
  request.tally.Run(first, args);

  Exact exact(call, args, sizes.local_experts);
  std::optional<Delivery> delivery;
  std::optional<NewHandle> handle;
  exact.End(args, [&] {
    delivery.emplace(call, request.payload, exact.counts.rows, Tensor{"out", Py_None}, true,
                     request.has_weights, args);
    const bool fits = delivery->room <= first.form.room;
    handle = fits ? first : NewHandle(call, args, sizes, delivery->room);
    if (!fits && call.stream != Py_None && call.device.is_gpu()) {
      Get<"record_stream">(first.memory.tensor)(call.stream);
    }
    handle->form.capacity = Narrow(delivery->capacity);
    call.member.last_received = handle->form.received = exact.counts.tokens;
    handle->GiveTo(args);
    call.AwaitTorch();
  });
  return delivery->ToResult(exact.ExpertCounts(), handle->ToHandle());
}

}  // namespace

Object DispatchByExpert(Member& member, Arg x, Arg ids, Arg experts, Arg max_tokens, Arg scales,
                        Arg cast, Arg scale_layout, Arg split, Arg lane, Arg sms, Arg stream) {
  Call call(member, lane, sms, stream);
  expertd_dispatch_args args =
      ArgsFor(EXPERTD_LAYOUT_EXPERT, call.device.ReadIds(ids), experts, max_tokens);
  const Payload payload(call, x, scales, cast, scale_layout, args);
  if (payload.aligns_columns()) Refuse("scale_layout", scale_layout, "another in this layout");
  const expertd_sizes sizes = SizesOf(member, args);
  const Output rows = payload.NewRows(sizes, EXPERTD_LAYOUT_EXPERT);
  const Output row_scales = payload.NewScales(sizes);
  const Output counts = call.device.Allocate(Type::kInt32, {sizes.local_experts});
  const Output missing = call.NewMissing();
  const NewHandle handle(call, args, sizes, sizes.rows);
  handle.GiveTo(args);
  args.out = rows.data;
  args.out_scales = row_scales.data;
  args.expert_counts = counts.as<int32_t>();
  args.missing = missing.as<int32_t>();
  call.AwaitTorch();
  Object receive;
  if (IsTrue(split)) {
    const Object held = Tuple(x, scales, ids, rows.tensor, row_scales.tensor, counts.tensor,
                              handle.memory.tensor, missing.tensor);
    receive = call.Split(expertd_dispatch, args, held, true);
  } else {
    call.Run(expertd_dispatch, args);
  }
  const Object fields =
      Tuple(rows.tensor, row_scales.tensor, counts.tensor, handle.ToHandle(), receive);
  return NewResult(Package::Get().expert_rows, fields, missing.tensor);
}

Object Dispatch(Member& member, Arg layout, Arg x, Arg ids, Arg experts, Arg max_tokens,
                Arg weights, Arg scales, Arg cast, Arg scale_layout, Arg alignment, Arg padding,
                Arg capacity, Arg out_given, Arg tally_given, Arg lane, Arg sms, Arg stream) {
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
  if (member.info.policy != EXPERTD_POLICY_MASK) return DispatchExactly(request);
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
  const Delivery delivery(call, payload, form.capacity, {"out", Py_None}, id_type != Py_None,
                          !factors.absent(), args);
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
  Exact exact(call, args, sizes.local_experts);
  exact.EndWithoutDispatch();
  return NewResult(Package::Get().counts, Tuple(exact.counts.rows, exact.ExpertCounts()));
}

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
