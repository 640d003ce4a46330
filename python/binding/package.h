// What the binding takes from the Python package around it: the types of results, and its words.
#pragma once

#include "python/binding/objects.h"

namespace expertd::binding {

struct Package {
  /// The module calls it once, before all else.
  static void Import();
  static const Package& Get();

  Object handle;
  Object packed_handle;
  Object token_rows;
  Object expert_rows;
  Object expanded_rows;
  Object combined;
  Object counts;
  Object tally;
  Object event;
  Object error_of;
  Object tag_of;
};

/// One of the package's named tuples. Its own constructor is written in Python, and would take
/// longer than all of a call's checks. `missing` may be none.
Object NewResult(const Object& type, const Object& fields, const Object& missing = {});

}  // namespace expertd::binding
