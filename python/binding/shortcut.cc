// expertd.Shortcut.

#include <tuple>

#include "python/binding/native_type.h"
#include "python/binding/operations.h"
#include "python/binding/package.h"

namespace expertd::binding {
namespace {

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

class Shortcut {
 public:
  static constexpr const char* kTypeName = "expertd.Shortcut";

  static std::vector<PyType_Slot> Slots() {
    using Type = NativeType<Shortcut>;
    static PyMethodDef methods[] = {Type::Method<&Shortcut::Dispatch>("dispatch"),
                                    Type::Method<&Shortcut::Combine>("combine"),
                                    {}};
    return {{Py_tp_methods, methods}};
  }

  Shortcut(MemberPtr&& member, OnlyFor&& only, Arg order, Arg sms, Object&& no_biases) noexcept
      : member_(std::move(member)),
        only_(std::move(only)),
        order_(Object::Share(order)),
        sms_(Object::Share(sms)),
        no_biases_(std::move(no_biases)) {}

  Member& member() const { return *member_; }

 private:
  Object Dispatch(Arg x, Arg ids, Arg experts, Arg max_tokens, Arg cast, Arg scale_layout,
                  Arg split) {
    return UnlessRefused([&] {
      return DispatchByExpertOnly(&only_, *member_, x, ids, experts, max_tokens, Py_None, cast,
                                  scale_layout, split, Py_None, sms_.get(), Py_None);
    });
  }

  Object Combine(Arg x, Arg handle, Arg ids, Arg weights, Arg out, Arg split) {
    return UnlessRefused([&] {
      return CombineOnly(&only_, *member_, x, handle, ids, weights, no_biases_.get(), Py_None, out,
                         order_.get(), Py_None, split, Py_None, sms_.get(), Py_None);
    });
  }

  const MemberPtr member_;
  const OnlyFor only_;
  const Object order_;
  const Object sms_;
  const Object no_biases_;
};

}  // namespace

bool OnlyFor::Admits(const expertd_shape& other) const {
  const auto sizes = [](const expertd_shape& of) {
    return std::tuple(of.layout, of.hidden, of.experts, of.topk, of.max_tokens);
  };
  return sizes(shape) == sizes(other);
}

Object NewShortcut(Member& member, Arg hidden, Arg experts, Arg topk, Arg max_tokens, Arg order,
                   Arg sms, Arg handle_type) {
  const expertd_shape shape{.layout = EXPERTD_LAYOUT_EXPERT,
                            .hidden = ReadCount("hidden", hidden),
                            .experts = ReadCount("experts", experts),
                            .topk = ReadCount("topk", topk),
                            .max_tokens = ReadCount("max_tokens", max_tokens)};
  ReadOrder(order);
  ReadCount("sms", sms);
  Object type = Object::Share(handle_type);
  if (!PyType_Check(handle_type) ||
      PyType_IsSubtype(type.as_type(), Package::Get().handle.as_type()) == 0) {
    Refuse("handle_type", handle_type, "expertd.Handle or a class derived from it");
  }
  return NativeType<Shortcut>::New(member.shared_from_this(), OnlyFor{shape, std::move(type)},
                                   order, sms, Tuple());
}

}  // namespace expertd::binding
