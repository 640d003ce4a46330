// The operations of a Group. expertd/_binding.pyi says what each returns.
#pragma once

#include "python/binding/member.h"

namespace expertd::binding {

Object DispatchByExpert(Member& member, Arg x, Arg ids, Arg experts, Arg max_tokens, Arg scales,
                        Arg cast, Arg scale_layout, Arg split, Arg lane, Arg sms, Arg stream);
/// In the token layout or the expanded one.
Object Dispatch(Member& member, Arg layout, Arg x, Arg ids, Arg experts, Arg max_tokens,
                Arg weights, Arg scales, Arg cast, Arg scale_layout, Arg alignment, Arg padding,
                Arg capacity, Arg out, Arg tally, Arg counted, Arg lane, Arg sms, Arg stream);
Object Redispatch(Member& member, Arg layout, Arg x, Arg handle, Arg weights, Arg scales, Arg cast,
                  Arg scale_layout, Arg padding, Arg id_type, Arg lane, Arg sms, Arg stream);
Object Count(Member& member, Arg layout, Arg ids, Arg experts, Arg max_tokens, Arg hidden,
             Arg alignment, Arg lane, Arg sms, Arg stream);
Object Tally(Member& member, Arg ids, Arg experts, Arg stream);

Object Combine(Member& member, Arg x, Arg handle, Arg ids, Arg weights, Arg biases, Arg row_weights,
               Arg out, Arg order, Arg signals, Arg split, Arg lane, Arg sms, Arg stream);

}  // namespace expertd::binding
