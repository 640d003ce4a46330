// The operations of a Group. expertd/_binding.pyi says what each returns.
#pragma once

#include "python/binding/member.h"

namespace expertd::binding {

Object DispatchByExpert(Member& member, Arg x, Arg ids, Arg experts, Arg max_tokens, Arg scales,
                        Arg cast, Arg scale_layout, Arg split, Arg lane, Arg sms, Arg stream,
                        Arg only);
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
               Arg out, Arg order, Arg signals, Arg split, Arg lane, Arg sms, Arg stream, Arg only);

/// `only` is None, or else the shape of a shortcut. With that an operation gives a plain tuple, and
/// for another shape does nothing and gives None.
bool IsOtherShape(Arg only, const expertd_shape& shape);
Object NewShortcut(Arg hidden, Arg experts, Arg topk, Arg max_tokens, Arg order, Arg sms);
Object DispatchByShortcut(Member& member, Arg box, Arg x, Arg ids, Arg experts, Arg max_tokens,
                          Arg cast, Arg scale_layout, Arg split);
Object CombineByShortcut(Member& member, Arg box, Arg x, Arg handle, Arg ids, Arg weights, Arg out,
                         Arg split);

}  // namespace expertd::binding
