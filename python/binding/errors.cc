#include "python/binding/errors.h"

#include <cstring>

#include "python/binding/package.h"

namespace expertd::binding {
namespace {

/// Null unless `given` is a string that C can hold.
const char* Utf8(Arg given) {
  if (!PyUnicode_Check(given)) return nullptr;
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(given, &size);
  if (text == nullptr) PyErr_Clear();
  return text != nullptr && std::strlen(text) == static_cast<size_t>(size) ? text : nullptr;
}

}  // namespace

Failure Failure::Last() {
  const expertd_error& error = *expertd_last_error();
  return {.code = error.code,
          .message = error.message,
          .operation = error.operation,
          .lane = error.lane,
          .rank = error.rank,
          .sequence = error.sequence,
          .field = error.field,
          .ranks = std::to_array(error.ranks),
          .values = std::to_array(error.values)};
}

Object Failure::ToException(const Object& reword) const {
  const Object disagreement =
      Tuple(field.c_str(), Tuple(ranks[0], ranks[1]), Tuple(values[0], values[1]));
  return Package::Get().error_of(reword, code, message.c_str(), operation.c_str(), lane, sequence,
                                 rank, disagreement);
}

void Failure::Raise(const Object& reword) const {
  try {
    const Object error = ToException(reword);
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error.get());
  } catch (const Raised& instead) {
    instead.Restore();
  }
}

void Refuse(const char* name, const std::string& found, const std::string& wanted) {
  throw Failure{EXPERTD_INVALID_ARGUMENT,
                "`" + std::string(name) + "` is " + found + "; it must be " + wanted};
}

void Refuse(const char* name, Arg given, const std::string& wanted) {
  const bool is_short =
      given == Py_None || PyLong_Check(given) || PyFloat_Check(given) || PyUnicode_Check(given);
  Refuse(name,
         is_short ? Text(Object::Own(PyObject_Repr(given)))
                  : "of the type " + Text(Get<"__name__">(Object::Own(PyObject_Type(given)))),
         wanted);
}

std::string Text(const Object& object) {
  const Object text = Object::Own(PyObject_Str(object.get()));
  const char* utf8 = Utf8(text.get());
  return utf8 == nullptr ? "?" : utf8;
}

int64_t ReadInteger(const char* name, Arg given, int64_t least, int64_t most) {
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(given, &overflow);
  if (value == -1 && PyErr_Occurred() != nullptr) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw Raised();
    PyErr_Clear();
    Refuse(name, given, "an integer");
  }
  if (overflow != 0 || value < least || value > most) {
    Refuse(name, given, "from " + std::to_string(least) + " to " + std::to_string(most));
  }
  return value;
}

int FindChoice(const char* name, Arg given, std::initializer_list<const char*> choices) {
  const char* text = Utf8(given);
  const auto* found = std::ranges::find_if(choices, [&](const char* choice) {
    return *choice == 0 ? given == Py_None : text && std::strcmp(choice, text) == 0;
  });
  if (found != choices.end()) return static_cast<int>(found - choices.begin());
  std::string wanted;
  for (const char* choice : choices) {
    wanted += wanted.empty() ? "one of " : ", ";
    wanted += *choice == 0 ? "None" : "'" + std::string(choice) + "'";
  }
  Refuse(name, given, wanted);
}

const char* ReadText(const char* name, Arg given) {
  const char* text = Utf8(given);
  if (text == nullptr && given != Py_None) Refuse(name, given, "a string");
  return text;
}

}  // namespace expertd::binding
