// What a dispatch allocates, and enters in its arguments.
#pragma once

#include "python/binding/handle.h"
#include "python/binding/package.h"
#include "python/binding/payload.h"

namespace expertd::binding {

/// Scales are words, so columns of this many rows start at multiples of 16 bytes.
constexpr int64_t kColumnMultiple = 4;

/// This also refuses a shape that is out of range, before anything is allocated for it.
inline expertd_sizes SizesOf(const Member& member, const expertd_dispatch_args& args) {
  expertd_sizes sizes{.size = sizeof sizes};
  Succeed(expertd_get_sizes(&args, member.info.rank, member.info.ranks, &sizes));
  return sizes;
}

/// The handle that a dispatch is about to fill.
struct NewHandle {
  /// Adds the memory to `allocation`. It has `spare` bytes more, at an address that suits any ids.
  NewHandle(Allocation& allocation, const Call& call, const expertd_dispatch_args& args,
            const expertd_sizes& sizes, int64_t room, int64_t spare = 0)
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
        spare_at(spare == 0 ? tables.bytes : RoundUp(tables.bytes, sizeof(int64_t))) {
    allocation.Add(memory, Type::kInt32, {(spare_at + spare) / kWord});
  }

  void GiveTo(expertd_dispatch_args& args) const {
    const auto table = [this](int64_t at) { return reinterpret_cast<int32_t*>(memory.data + at); };
    args.handle = memory.data;
    args.out_tokens = table(tables.source_tokens);
    args.source_counts = table(tables.source_counts);
    args.expert_counts = table(tables.expert_counts);
    args.expert_ends = form.alignment == 0 ? nullptr : table(tables.expert_ends);
  }

  Object ToHandle() const {
    const Package& package = Package::Get();
    return form.ToHandle(memory.tensor,
                         form.alignment == 0 ? package.handle : package.packed_handle);
  }

  HandleForm form;
  HandleForm::Tables tables;
  int64_t spare_at;
  Output memory;
};

/// The outputs of a dispatch in the token layout or the expanded one.
struct Delivery {
  /// Adds outputs of `capacity` rows to `allocation`. `out` may be absent.
  Delivery(Allocation& allocation, const Call& call, const Payload& payload, int64_t capacity,
           const Tensor& out, bool has_ids, bool has_weights, expertd_dispatch_args args)
      : by_token(args.shape.layout == EXPERTD_LAYOUT_TOKEN),
        capacity(capacity),
        room(RoomFor(payload, capacity)) {
    args.capacity = Narrow(room);
    const expertd_sizes sizes = SizesOf(call.member, args);
    const int64_t topk = args.shape.topk;
    if (out.absent()) {
      payload.AddRows(allocation, x, sizes, args.shape.layout);
    } else {
      x = payload.GivenRows(out, sizes);
    }
    payload.AddScales(allocation, scales, sizes);
    if (has_ids && by_token) {
      const Type type = args.id_type == EXPERTD_IDS_INT64 ? Type::kInt64 : Type::kInt32;
      allocation.Add(ids, type, {room, topk});
    }
    if (has_weights && by_token) allocation.Add(weights, Type::kFloat32, {room, topk});
    if (has_weights && !by_token) allocation.Add(weights, Type::kFloat32, {room});
    call.AddMissing(allocation, missing);
  }

  /// Makes that allocation, and enters the outputs in `args`.
  void Make(Allocation& allocation, const Call& call, expertd_dispatch_args& args) const {
    allocation.Make();
    args.capacity = Narrow(room);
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

}  // namespace expertd::binding
