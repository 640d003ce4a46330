// The library's sizes, which need no group.
#pragma once

#include "python/binding/errors.h"

namespace expertd::binding {

/// The options that decide a window's size. `options` is a dict with the names of Group's.
expertd_join_options ReadWindow(Arg options);

Object StagingBytes(Arg layout, Arg ranks, Arg hidden, Arg experts, Arg topk, Arg max_tokens);
Object SlotBytes(Arg layout, Arg ranks, Arg hidden, Arg experts, Arg topk, Arg max_tokens,
                 Arg order);
Object WindowBytes(Arg window, Arg nodes);
/// The first of a rank's experts, and one past its last.
Object LocalExperts(Arg rank, Arg ranks, Arg experts);
/// The fields of expertd.handle.Offsets, for a handle's form.
Object HandleOffsets(Arg form);

}  // namespace expertd::binding
