// Failures of the library, refusals of the binding, and how both become Python's exceptions.
#pragma once

#include <array>
#include <initializer_list>
#include <string>
#include <string_view>

#include "expertd/expertd.h"
#include "python/binding/objects.h"

namespace expertd::binding {

/// An expertd_error that owns its strings, so that it can be thrown and can leave its thread.
struct Failure {
  /// The calling thread's last one. It needs no GIL.
  static Failure Last();

  /// `reword` is a Group's option of that name.
  Object ToException(const Object& reword) const;
  void Raise(const Object& reword) const;

  expertd_code code;
  std::string message;
  std::string operation;
  int lane = -1;
  int rank = -1;
  int64_t sequence = -1;
  std::string field;
  std::array<int32_t, 2> ranks{};
  std::array<int64_t, 2> values{};
};

/// Throws the failure of the call that the calling thread has just made, if there was one.
inline void Succeed(expertd_code code) {
  if (code != EXPERTD_OK) throw Failure::Last();
}

/// Throws what Python gets as ArgumentError: "`name` is found; it must be wanted".
[[noreturn]] void Refuse(const char* name, const std::string& found, const std::string& wanted);
/// The same, where the argument is shown by its value or its type.
[[noreturn]] void Refuse(const char* name, Arg given, const std::string& wanted);

std::string Text(const Object& object);

/// Takes any object that Python allows as an index.
int64_t ReadInteger(const char* name, Arg given, int64_t least, int64_t most);
/// An integer that is not negative and fits the library's fields, which has the exact limits.
inline int32_t ReadCount(const char* name, Arg given) {
  return static_cast<int32_t>(ReadInteger(name, given, 0, INT32_MAX));
}
inline uint64_t ReadBytes(const char* name, Arg given) {
  return ReadInteger(name, given, 0, INT64_MAX);
}
int FindChoice(const char* name, Arg given, std::initializer_list<const char*> choices);
/// The place of a string among `kChoices`, in which an empty one stands for None.
template <Name... kChoices>
int ReadChoice(const char* name, Arg given) {
  // Python interns a program's literals, so their text need not be read.
  int place = -1;
  if (((++place, given == (kChoices.text[0] == 0 ? Py_None : Interned<kChoices>())) || ...)) {
    return place;
  }
  return FindChoice(name, given, {kChoices.text...});
}
/// Null for None. The text lasts as long as `given`.
const char* ReadText(const char* name, Arg given);

inline expertd_layout ReadLayout(Arg given) {
  return static_cast<expertd_layout>(ReadChoice<"token", "expert", "expanded">("layout", given));
}
inline expertd_sum ReadOrder(Arg given) {
  return static_cast<expertd_sum>(
      ReadChoice<"biases_last", "biases_first", "round_once">("order", given));
}

}  // namespace expertd::binding
