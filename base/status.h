#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define EXPERTD_RETURN_IF_ERROR(expression)                                 \
  do {                                                                      \
    if (absl::Status returned_status = (expression); !returned_status.ok()) \
      return returned_status;                                               \
  } while (false)

#define EXPERTD_JOIN_TOKENS_(a, b) a##b
#define EXPERTD_JOIN_TOKENS(a, b) EXPERTD_JOIN_TOKENS_(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define EXPERTD_ASSIGN_OR_RETURN_(result, target, expression) \
  auto result = (expression);                                 \
  if (!result.ok()) return std::move(result).status();        \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define EXPERTD_ASSIGN_OR_RETURN(target, expression) \
  EXPERTD_ASSIGN_OR_RETURN_(EXPERTD_JOIN_TOKENS(result_, __LINE__), target, expression)
