#include "python/binding/handle.h"
#include "python/binding/operations.h"
#include "python/binding/package.h"
#include "python/binding/split.h"

namespace expertd::binding {
namespace {

/// A caller may cut off the unused rows of the token and expanded layouts.
int64_t RowsOf(const Tensor& tensor, const HandleForm& form) {
  const bool all_used =
      form.layout == EXPERTD_LAYOUT_TOKEN && form.received >= 0 && form.alignment == 0;
  return tensor.dims == 0 || all_used ? form.capacity
                                      : std::min<int64_t>(tensor.shape[0], form.capacity);
}

/// Checks `x`, and sets what follows from it.
void ReadRows(const Call& call, Arg given, const HandleForm& form, expertd_combine_args& args) {
  const Tensor x = call.WithoutGradients(call.device.Read("x", given));
  const bool by_expert = form.layout == EXPERTD_LAYOUT_EXPERT;
  const int64_t rows = by_expert ? form.capacity : RowsOf(x, form);
  const int64_t hidden = x.dims == (by_expert ? 3 : 2) ? x.shape[x.dims - 1] : form.hidden;
  if (by_expert) {
    call.device.Require(x, Type::kBfloat16, {form.local_experts, rows, hidden});
  } else {
    call.device.Require(x, Type::kBfloat16, {rows, hidden});
    args.capacity = Narrow(rows);
  }
  args.shape.hidden = Narrow(hidden);
  args.x = x.data;
}

/// Returns the tensors, in a tuple that the caller cannot change.
Object ReadBiases(const Call& call, Arg given, expertd_combine_args& args) {
  if (PyTuple_CheckExact(given) && Py_SIZE(given) == 0) return Object::Share(given);
  if (!PyTuple_Check(given) && !PySequence_Check(given)) {
    Refuse("biases", given, "a sequence of tensors");
  }
  Object biases = Object::Own(PySequence_Tuple(given));
  const Py_ssize_t count = PyTuple_Size(biases.get());
  if (count > std::ssize(args.biases)) {
    Refuse("biases", std::to_string(count) + " tensors", "at most 2");
  }
  for (Py_ssize_t index = 0; index < count; ++index) {
    const Tensor bias = call.device.ReadOptional("biases", PyTuple_GetItem(biases.get(), index),
                                                 Type::kBfloat16, {args.tokens, args.shape.hidden});
    args.biases[index] = call.WithoutGradients(bias).data;
  }
  return biases;
}

void ReadRowWeights(const Call& call, Arg given, const HandleForm& form,
                    expertd_combine_args& args) {
  const Tensor weights = call.WithoutGradients(call.device.Read("row_weights", given));
  if (weights.absent()) return;
  if (form.layout == EXPERTD_LAYOUT_EXPERT) weights.Refuse("None in the expert layout");
  const int64_t rows = std::max<int64_t>(RowsOf(weights, form), args.capacity);
  if (form.layout == EXPERTD_LAYOUT_TOKEN) {
    call.device.Require(weights, Type::kFloat32, {rows, form.topk});
  } else {
    call.device.Require(weights, Type::kFloat32, {rows});
  }
  args.x_weights = reinterpret_cast<const float*>(weights.data);
}

/// Takes None or an expertd.Signals.
void ReadSignals(const Call& call, Arg given, const HandleForm& form, expertd_combine_args& args) {
  if (given == Py_None) return;
  if (!PyTuple_Check(given) || PyTuple_Size(given) != 4) {
    Refuse("signals", given, "an expertd.Signals");
  }
  if (form.layout != EXPERTD_LAYOUT_EXPERT) {
    Refuse("signals", "given", "left out unless the handle is of the expert layout");
  }
  const Tensor words = call.device.Read("signals.words", PyTuple_GetItem(given, 0));
  args.signal_value = Narrow(ReadInteger("signals.value", PyTuple_GetItem(given, 1), 1, INT32_MAX));
  args.signal_rows = ReadCount("signals.rows", PyTuple_GetItem(given, 2));
  args.signal_sms = ReadCount("signals.sms", PyTuple_GetItem(given, 3));
  const int64_t rows = args.signal_rows;
  const int64_t least = form.local_experts * (rows == 0 ? 1 : RoundUp(form.capacity, rows) / rows);
  if (!words.here || !words.contiguous || words.type != Type::kInt32 || words.elements < least) {
    words.Refuse(
        call.device.On("at least " + std::to_string(least) + " contiguous elements of int32"));
  }
  args.signals = reinterpret_cast<const int32_t*>(words.data);
  // A rank without experts has no words, and an empty tensor has no address.
  if (least == 0 && words.data == nullptr)
    args.signal_value = args.signal_rows = args.signal_sms = 0;
}

}  // namespace

Object CombineOnly(const OnlyFor* only, Member& member, Arg x, Arg handle_given, Arg ids_given,
                   Arg weights, Arg biases_given, Arg row_weights, Arg out_given, Arg order,
                   Arg signals, Arg split, Arg lane, Arg sms, Arg stream) {
  Call call(member, lane, sms, stream);
  const Device& device = call.device;
  const Handle handle = Handle::Read(call, handle_given);
  const HandleForm& form = handle.form;
  const bool splits = IsTrue(split);
  if (form.layout != EXPERTD_LAYOUT_EXPERT && (splits || ids_given != Py_None)) {
    Refuse(splits ? "split" : "ids", "given", "left out unless the handle is of the expert layout");
  }
  expertd_combine_args args{.size = sizeof args,
                            .shape = form.shape(),
                            .tokens = form.tokens,
                            .handle = handle.data,
                            .sum = ReadOrder(order),
                            .whole_weights = member.options.whole_weights};
  ReadRows(call, x, form, args);
  if (only != nullptr && !only->Admits(args.shape)) return {};
  ReadSignals(call, signals, form, args);
  // Ids of another shape than the dispatch's set that of the weights and of the result.
  const Tensor ids = ids_given == Py_None ? Tensor{"ids", ids_given} : device.ReadIds(ids_given);
  const int64_t tokens = ids.absent() ? form.tokens : ids.shape[0];
  const int64_t topk = ids.absent() ? form.topk : ids.shape[1];
  const Tensor factors = device.Read("weights", weights);
  if (!factors.absent()) {
    if (!ids.absent() && !factors.Has({tokens, topk})) factors.Refuse("of the shape of `ids`");
    device.Require(factors, Type::kFloat32, {tokens, topk});
  }
  const Tensor given_out =
      device.ReadOptional("out", out_given, Type::kBfloat16, {tokens, args.shape.hidden});
  args.ids = ids.data;
  args.id_type = IdTypeOf(ids);
  args.weights = reinterpret_cast<const float*>(call.WithoutGradients(factors).data);
  args.out = call.WithoutGradients(given_out).data;
  const Object biases = ReadBiases(call, biases_given, args);
  ReadRowWeights(call, row_weights, form, args);
  if (tokens != form.tokens || topk != form.topk) {
    return only != nullptr ? Object() : ToPython(call.launch.lane);
  }

  Allocation allocation(device);
  Output out{Object::Share(out_given), given_out.data}, sums, missing;
  if (given_out.absent()) allocation.Add(out, Type::kBfloat16, {tokens, args.shape.hidden});
  if (row_weights != Py_None) allocation.Add(sums, Type::kFloat32, {tokens, topk});
  call.AddMissing(allocation, missing);
  allocation.Make();
  args.out = out.data;
  args.out_weights = sums.as<float>();
  args.missing = missing.as<int32_t>();
  call.AwaitTorch(handle.copied);
  Object receive;
  if (splits) {
    receive = Split(call, args,
                    {x, handle.memory.get(), ids_given, weights, biases.get(), signals,
                     out.tensor.get(), missing.tensor.get()},
                    given_out.absent() && Py_SIZE(biases.get()) == 0);
  } else {
    call.Run(expertd_combine, args);
  }
  Object fields = Tuple(out.tensor, sums.tensor, receive);
  return only != nullptr ? fields : NewResult(Package::Get().combined, fields, missing.tensor);
}

}  // namespace expertd::binding
