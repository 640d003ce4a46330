// The calls of an expertd.Shortcut.

#include <tuple>

#include "python/binding/operations.h"

namespace expertd::binding {
namespace {

struct Shortcut {
  /// The box of an expertd_shape.
  Object shape;
  Object order;
  Object sms;
};

/// Gives None for a refusal, which has changed nothing.
template <class Operation>
Object UnlessRefused(Operation operation) {
  try {
    return operation();
  } catch (const Failure& failure) {
    if (failure.code != EXPERTD_INVALID_ARGUMENT || !failure.operation.empty()) throw;
    return {};
  }
}

}  // namespace

Object NewShortcut(Arg hidden, Arg experts, Arg topk, Arg max_tokens, Arg order, Arg sms) {
  const expertd_shape shape{.layout = EXPERTD_LAYOUT_EXPERT,
                            .hidden = ReadCount("hidden", hidden),
                            .experts = ReadCount("experts", experts),
                            .topk = ReadCount("topk", topk),
                            .max_tokens = ReadCount("max_tokens", max_tokens)};
  ReadOrder(order);
  ReadCount("sms", sms);
  return Box(Shortcut{Box(shape), Object::Share(order), Object::Share(sms)});
}

bool IsOtherShape(Arg only, const expertd_shape& shape) {
  if (only == Py_None) return false;
  const auto sizes = [](const expertd_shape& of) {
    return std::tuple(of.layout, of.hidden, of.experts, of.topk, of.max_tokens);
  };
  return sizes(Unbox<expertd_shape>(only)) != sizes(shape);
}

Object DispatchByShortcut(Member& member, Arg box, Arg x, Arg ids, Arg experts, Arg max_tokens,
                          Arg cast, Arg scale_layout, Arg split) {
  const Shortcut& shortcut = Unbox<Shortcut>(box);
  return UnlessRefused([&] {
    return DispatchByExpert(member, x, ids, experts, max_tokens, Py_None, cast, scale_layout, split,
                            Py_None, shortcut.sms.get(), Py_None, shortcut.shape.get());
  });
}

Object CombineByShortcut(Member& member, Arg box, Arg x, Arg handle, Arg ids, Arg weights, Arg out,
                         Arg split) {
  const Shortcut& shortcut = Unbox<Shortcut>(box);
  const Object result = UnlessRefused([&] {
    return Combine(member, x, handle, ids, weights, Tuple().get(), Py_None, out,
                   shortcut.order.get(), Py_None, split, Py_None, shortcut.sms.get(), Py_None,
                   shortcut.shape.get());
  });
  return PyLong_CheckExact(result.get()) ? Object() : result;
}

}  // namespace expertd::binding
