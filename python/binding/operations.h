// The operations of a Group. expertd/_binding.pyi says what each returns.
#pragma once

#include "python/binding/member.h"

namespace expertd::binding {

/// What a shortcut is bound to. With it an operation gives a plain tuple, and for another shape
/// does nothing and gives None.
struct OnlyFor {
  bool Admits(const expertd_shape& other) const;

  expertd_shape shape;
  Object handle_type;
};

Object NewShortcut(Member& member, Arg hidden, Arg experts, Arg topk, Arg max_tokens, Arg order,
                   Arg sms, Arg handle_type);

/// `only` may be null.
Object DispatchByExpertOnly(const OnlyFor* only, Member& member, Arg x, Arg ids, Arg experts,
                            Arg max_tokens, Arg scales, Arg cast, Arg scale_layout, Arg split,
                            Arg lane, Arg sms, Arg stream);
inline Object DispatchByExpert(Member& member, Arg x, Arg ids, Arg experts, Arg max_tokens,
                               Arg scales, Arg cast, Arg scale_layout, Arg split, Arg lane, Arg sms,
                               Arg stream) {
  return DispatchByExpertOnly(nullptr, member, x, ids, experts, max_tokens, scales, cast,
                              scale_layout, split, lane, sms, stream);
}
/// In the token layout or the expanded one.
Object Dispatch(Member& member, Arg layout, Arg x, Arg ids, Arg experts, Arg max_tokens,
                Arg weights, Arg scales, Arg cast, Arg scale_layout, Arg alignment, Arg padding,
                Arg capacity, Arg out, Arg tally, Arg choose_stream, Arg lane, Arg sms, Arg stream);
Object Redispatch(Member& member, Arg layout, Arg x, Arg handle, Arg weights, Arg scales, Arg cast,
                  Arg scale_layout, Arg padding, Arg id_type, Arg lane, Arg sms, Arg stream);
Object Count(Member& member, Arg layout, Arg ids, Arg experts, Arg max_tokens, Arg hidden,
             Arg alignment, Arg lane, Arg sms, Arg stream);
Object Tally(Member& member, Arg ids, Arg experts, Arg stream);

/// `only` may be null.
Object CombineOnly(const OnlyFor* only, Member& member, Arg x, Arg handle, Arg ids, Arg weights,
                   Arg biases, Arg row_weights, Arg out, Arg order, Arg signals, Arg split,
                   Arg lane, Arg sms, Arg stream);
inline Object Combine(Member& member, Arg x, Arg handle, Arg ids, Arg weights, Arg biases,
                      Arg row_weights, Arg out, Arg order, Arg signals, Arg split, Arg lane,
                      Arg sms, Arg stream) {
  return CombineOnly(nullptr, member, x, handle, ids, weights, biases, row_weights, out, order,
                     signals, split, lane, sms, stream);
}

}  // namespace expertd::binding
