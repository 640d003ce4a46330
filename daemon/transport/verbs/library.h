// libibverbs, loaded at run time. Posting and polling are inline, and go through its objects.
#pragma once

#include <infiniband/verbs.h>

#include <memory>

#include "base/status.h"

// A member's name is the function's without `ibv_`.
#define EXPERTD_VERBS_FUNCTIONS(F) \
  F(ack_async_event)               \
  F(ack_cq_events)                 \
  F(alloc_pd)                      \
  F(close_device)                  \
  F(create_ah)                     \
  F(create_comp_channel)           \
  F(create_cq)                     \
  F(create_qp)                     \
  F(create_srq)                    \
  F(dealloc_pd)                    \
  F(dereg_mr)                      \
  F(destroy_ah)                    \
  F(destroy_comp_channel)          \
  F(destroy_cq)                    \
  F(destroy_qp)                    \
  F(destroy_srq)                   \
  F(event_type_str)                \
  F(free_device_list)              \
  F(get_async_event)               \
  F(get_cq_event)                  \
  F(get_device_list)               \
  F(modify_qp)                     \
  F(open_device)                   \
  F(query_device)                  \
  F(reg_dmabuf_mr)                 \
  F(reg_mr_iova2)                  \
  F(wc_status_str)

namespace expertd::verbs {

struct Library {
  static absl::StatusOr<const Library*> Load();

#define EXPERTD_DECLARE(name) decltype(&::ibv_##name) name = nullptr;  // NOLINT
  EXPERTD_VERBS_FUNCTIONS(EXPERTD_DECLARE)
#undef EXPERTD_DECLARE
  // verbs.h wraps these two in a macro or an inline function, so they are declared by hand.
  int (*query_port)(ibv_context*, uint8_t, ibv_port_attr*) = nullptr;
  decltype(&::_ibv_query_gid_table) query_gid_table = nullptr;
};

template <class Object>
using Owned = std::shared_ptr<Object>;

/// The error for errno. `what` completes "cannot ...".
absl::Status LastError(const std::string& what);

/// Takes what a call of the library has just made, or gives the error if that is null.
template <class Object>
absl::StatusOr<Owned<Object>> Own(Object* object, int (*destroy)(Object*), const char* what) {
  if (object == nullptr) return LastError(what);
  return Owned<Object>(object, destroy);
}

}  // namespace expertd::verbs
