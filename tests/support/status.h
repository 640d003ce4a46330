// GoogleTest checks for Status and StatusOr.
#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>

#include "base/status.h"

namespace expertd::test {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <class T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

inline testing::AssertionResult IsOk(const absl::Status& status) {
  return status.ok() ? testing::AssertionSuccess() : testing::AssertionFailure() << status;
}

/// Whether `result` is an error whose message has each of `parts`.
template <class Result>
testing::AssertionResult Fails(const Result& result, std::initializer_list<std::string> parts) {
  const absl::Status& status = StatusOf(result);
  if (status.ok()) return testing::AssertionFailure() << "it succeeded";
  for (const std::string& part : parts) {
    if (std::string(status.message()).find(part) == std::string::npos) {
      return testing::AssertionFailure() << '"' << part << "\" is not in " << status;
    }
  }
  return testing::AssertionSuccess() << status;
}

/// The same, for an error that also has `code`.
template <class Result>
testing::AssertionResult Fails(const Result& result, absl::StatusCode code,
                               std::initializer_list<std::string> parts = {}) {
  if (StatusOf(result).code() == code) return Fails(result, parts);
  return testing::AssertionFailure() << "wanted " << code << ", got " << StatusOf(result);
}

}  // namespace expertd::test

#define EXPECT_OK(result) EXPECT_TRUE(::expertd::test::IsOk(::expertd::test::StatusOf(result)))
#define ASSERT_OK(result) ASSERT_TRUE(::expertd::test::IsOk(::expertd::test::StatusOf(result)))

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSERT_OK_AND_ASSIGN_(result, target, expression) \
  auto result = (expression);                             \
  ASSERT_OK(result) << #expression;                       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define ASSERT_OK_AND_ASSIGN(target, expression) \
  ASSERT_OK_AND_ASSIGN_(EXPERTD_JOIN_TOKENS(result_, __LINE__), target, expression)
