#include "python/binding/handle.h"

#include <bit>

#include "python/binding/package.h"

namespace expertd::binding {
namespace {

using Fields = std::array<int32_t, sizeof(HandleForm) / sizeof(int32_t)>;

/// The library rounds the size of its part up to this.
constexpr int64_t kHandleAlignment = 16;

/// The form of the latest dispatch. The next handle that a call gets is mostly that dispatch's, and
/// in decode every layer has the same form. The GIL guards it.
struct Latest {
  Fields fields{};
  Object tuple;
  /// Of the library's part of the memory, or 0 until a call has needed it.
  int64_t bytes = 0;
};

/// It is never destroyed, since the interpreter ends before this library's statics do.
Latest& latest = *new Latest;

int64_t LibrarysBytes(const HandleForm& form) {
  const bool is_latest = std::bit_cast<Fields>(form) == latest.fields;
  if (is_latest && latest.bytes != 0) return latest.bytes;
  const auto bytes = static_cast<int64_t>(form.Sizes(form.ranks).handle_bytes);
  if (is_latest) latest.bytes = bytes;
  return bytes;
}

}  // namespace

HandleForm HandleForm::FromPython(Arg form) {
  if (latest.tuple && form == latest.tuple.get()) return std::bit_cast<HandleForm>(latest.fields);
  Fields fields{};
  if (!PyTuple_Check(form) || PyTuple_Size(form) != std::ssize(fields)) {
    Refuse("handle", "damaged", "as a dispatch has returned it");
  }
  for (int index = 0; index < std::ssize(fields); ++index) {
    fields[index] = Narrow(ReadInteger("handle", PyTuple_GetItem(form, index), -1, INT32_MAX));
  }
  return std::bit_cast<HandleForm>(fields);
}

Object HandleForm::ToHandle(const Object& memory, const Object& type) const {
  Object handle = Object::Own(PyType_GenericAlloc(type.as_type(), 0));
  const auto fields = std::bit_cast<Fields>(*this);
  if (fields != latest.fields) latest = {fields, ToPython(std::span(fields.data(), fields.size()))};
  Set<"_form">(handle, latest.tuple);
  Set<"memory">(handle, memory);
  return handle;
}

expertd_shape HandleForm::shape() const {
  return {.layout = static_cast<expertd_layout>(layout),
          .hidden = hidden,
          .experts = experts,
          .topk = topk,
          .max_tokens = max_tokens};
}

HandleForm::Tables HandleForm::TablesFor(const expertd_sizes& sizes) const {
  const int64_t lists = layout == EXPERTD_LAYOUT_EXPERT ? local_experts : 1;
  Tables tables{};
  tables.source_tokens =
      static_cast<int64_t>(sizes.handle_received + room * sizes.handle_entry_bytes) +
      kHandleAlignment;
  tables.source_counts = tables.source_tokens + kWord * lists * room;
  tables.expert_counts = tables.source_counts + kWord * lists * ranks;
  // In the expert layout these counts are a result of their own.
  if (layout == EXPERTD_LAYOUT_EXPERT)
    tables.expert_counts = RoundUp(tables.expert_counts, kTensorAlignment);
  tables.expert_ends = tables.expert_counts + kWord * local_experts;
  tables.bytes = tables.expert_ends + 2 * kWord * local_experts;
  return tables;
}

expertd_sizes HandleForm::Sizes(int group_ranks) const {
  const expertd_dispatch_args args{.size = sizeof args,
                                   .shape = shape(),
                                   .tokens = tokens,
                                   .capacity = layout == EXPERTD_LAYOUT_EXPERT ? 0 : room};
  expertd_sizes sizes{.size = sizeof sizes};
  Succeed(expertd_get_sizes(&args, 0, group_ranks, &sizes));
  return sizes;
}

Handle Handle::Read(const Call& call, Arg given) {
  if (!PyObject_TypeCheck(given, Package::Get().handle.as_type())) {
    Refuse("handle", given, "the handle of a dispatch");
  }
  Handle handle{HandleForm::FromPython(Get<"_form">(given).get()), Get<"memory">(given)};
  const Tensor memory = call.device.Read("handle", handle.memory.get());
  const int64_t bytes = LibrarysBytes(handle.form);
  if (!memory.here || memory.type != Type::kInt32 || !memory.contiguous ||
      memory.elements * kWord < bytes || handle.form.capacity > handle.form.room) {
    memory.Refuse(call.device.On("as a dispatch has returned it,"));
  }
  handle.data = memory.data;
  if (handle.form.ranks == call.member.info.ranks) return handle;

  const expertd_sizes sizes = handle.form.Sizes(call.member.info.ranks);
  const auto header = [&](const Object& of) {
    return Get<"narrow">(of)(0, 0, sizes.handle_starts / kWord);
  };
  const Object larger = Get<"new_zeros">(handle.memory)(sizes.handle_bytes / kWord);
  Get<"copy_">(header(larger))(header(handle.memory));
  call.RecordUse(larger);
  return {handle.form, larger, call.device.Read("handle", larger.get()).data, true};
}

}  // namespace expertd::binding
