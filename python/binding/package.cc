#include "python/binding/package.h"

namespace expertd::binding {
namespace {

/// It is never destroyed, since the interpreter ends before this library's statics do.
const Package* package = nullptr;

Object From(const char* module, const char* name) {
  return Get(Object::Own(PyImport_ImportModule(module)), name);
}

}  // namespace

void Package::Import() {
  package = new Package{.handle = From("expertd.handle", "Handle"),
                        .packed_handle = From("expertd.handle", "PackedHandle"),
                        .token_rows = From("expertd.results", "TokenRows"),
                        .expert_rows = From("expertd.results", "ExpertRows"),
                        .expanded_rows = From("expertd.results", "ExpandedRows"),
                        .combined = From("expertd.results", "Combined"),
                        .counts = From("expertd.results", "Counts"),
                        .tally = From("expertd.results", "Tally"),
                        .event = From("expertd.devices", "Event"),
                        .error_of = From("expertd._wording", "error_of"),
                        .tag_of = From("expertd._wording", "tag_of")};
}

const Package& Package::Get() { return *package; }

Object NewResult(const Object& type, const Object& fields, const Object& missing) {
  static const auto new_tuple = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
  Object result = Object::Own(new_tuple(type.as_type(), Tuple(fields).get(), nullptr));
  if (missing) Set<"missing">(result, missing);
  return result;
}

}  // namespace expertd::binding
