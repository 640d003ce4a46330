// The stream on which a call runs, and its ties to the caller's. expertd/devices.py has the
// contract.
#pragma once

#include "python/binding/objects.h"

namespace expertd::binding {

/// `order` is the box of an Order, or None on the CPU.
Object NewTurn(Arg order, Arg previous_event, Arg background, Arg allocates_there, Arg brief);

}  // namespace expertd::binding
