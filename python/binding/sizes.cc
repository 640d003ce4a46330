#include "python/binding/sizes.h"

#include "python/binding/handle.h"

namespace expertd::binding {
namespace {

expertd_shape ReadShape(Arg layout, Arg hidden, Arg experts, Arg topk, Arg max_tokens) {
  return {.layout = ReadLayout(layout),
          .hidden = ReadCount("hidden", hidden),
          .experts = ReadCount("experts", experts),
          .topk = ReadCount("topk", topk),
          .max_tokens = ReadCount("max_tokens", max_tokens)};
}

}  // namespace

expertd_join_options ReadWindow(Arg options) {
  const auto item = [options](const char* name) {
    return Object::Own(PyMapping_GetItemString(options, name));
  };
  const auto bytes = [&](const char* name) { return ReadBytes(name, item(name).get()); };
  const auto count = [&](const char* name) { return ReadCount(name, item(name).get()); };
  return {.size = sizeof(expertd_join_options),
          .ranks = count("ranks"),
          .slot_bytes = bytes("slot_bytes"),
          .heap_bytes = bytes("heap_bytes"),
          .pipe_depth = count("pipe_depth"),
          .pipe_bytes = bytes("pipe_bytes"),
          .high_throughput_only = IsTrue(item("high_throughput_only").get())};
}

Object StagingBytes(Arg layout, Arg ranks, Arg hidden, Arg experts, Arg topk, Arg max_tokens) {
  expertd_shape shape = ReadShape(layout, hidden, experts, topk, max_tokens);
  const int32_t size = ReadCount("ranks", ranks);
  const int32_t rows = Narrow(int64_t{size} * shape.max_tokens);
  uint64_t most = 0;
  for (const expertd_format format : {EXPERTD_FORMAT_BF16, EXPERTD_FORMAT_CAST_FP8}) {
    shape.format = format;
    uint64_t bytes = 0;
    Succeed(expertd_staging_bytes(&shape, size, shape.max_tokens, rows, &bytes));
    most = std::max(most, bytes);
  }
  return ToPython(most);
}

Object SlotBytes(Arg layout, Arg ranks, Arg hidden, Arg experts, Arg topk, Arg max_tokens,
                 Arg order) {
  const expertd_shape shape = ReadShape(layout, hidden, experts, topk, max_tokens);
  const int32_t size = ReadCount("ranks", ranks);
  const expertd_sum sum = ReadOrder(order);
  uint64_t bytes = 0;
  Succeed(shape.layout == EXPERTD_LAYOUT_EXPERT
              ? expertd_slot_bytes(&shape, size, &bytes)
              : expertd_packed_slot_bytes(&shape, size, sum, &bytes));
  return ToPython(bytes);
}

Object WindowBytes(Arg window, Arg nodes) {
  const expertd_join_options options = ReadWindow(window);
  uint64_t bytes = 0;
  Succeed(expertd_window_bytes(&options, ReadCount("nodes", nodes), &bytes));
  return ToPython(bytes);
}

Object LocalExperts(Arg rank, Arg ranks, Arg experts) {
  const expertd_dispatch_args args{
      .size = sizeof args,
      .shape = {.hidden = 8,
                .experts = Narrow(ReadInteger("experts", experts, 1, EXPERTD_MAX_EXPERTS)),
                .topk = 1}};
  expertd_sizes sizes{.size = sizeof sizes};
  Succeed(expertd_get_sizes(&args, ReadCount("rank", rank), ReadCount("ranks", ranks), &sizes));
  return Tuple(sizes.first_expert, sizes.first_expert + sizes.local_experts);
}

Object HandleOffsets(Arg given) {
  const HandleForm form = HandleForm::FromPython(given);
  const expertd_sizes sizes = form.Sizes(form.ranks);
  const HandleForm::Tables tables = form.TablesFor(sizes);
  return Tuple(sizes.handle_starts, sizes.handle_sent, sizes.handle_received, tables.source_tokens,
               tables.source_counts, tables.expert_counts, tables.expert_ends, tables.bytes);
}

}  // namespace expertd::binding
