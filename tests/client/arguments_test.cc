#include "client/arguments.h"

#include "tests/support/status.h"

namespace expertd::client {
namespace {

using test::Fails;

struct Old {
  size_t size;
  int64_t first;
};

struct New {
  size_t size;
  int64_t first;
  int64_t second;
};

TEST(ClientArguments, FieldsThatAnOlderCallerLacksAreZero) {
  const New theirs{.size = sizeof(Old), .first = 1, .second = 2};
  ASSERT_OK_AND_ASSIGN(const New ours, ReadSized(&theirs, "args"));
  EXPECT_EQ(ours.first, 1);
  EXPECT_EQ(ours.second, 0);
}

TEST(ClientArguments, NewerCallerMayNotSetUnknownFields) {
  New theirs{.size = sizeof(New), .first = 1};
  Old ours{};
  ASSERT_OK(ReadSized(&theirs, &ours, sizeof ours, "args"));
  EXPECT_EQ(ours.first, 1);
  theirs.second = -1;
  EXPECT_TRUE(Fails(ReadSized(&theirs, &ours, sizeof ours, "args"),
                    absl::StatusCode::kUnimplemented, {"`args`", "byte 16", EXPERTD_VERSION}));
}

TEST(ClientArguments, SizeThatWasNeverSetIsRefused) {
  for (const size_t size : {size_t{0}, sizeof(void*), ~size_t{0}}) {
    New theirs{.size = size};
    EXPECT_TRUE(Fails(ReadSized(&theirs, "args"), {"`args->size`", "sizeof"})) << size;
    EXPECT_TRUE(Fails(WriteSized(&theirs, sizeof theirs, &theirs, "info"), {"`info->size`"}));
  }
}

TEST(ClientArguments, WritingStopsAtAnOlderCallersSize) {
  const New ours{.size = sizeof(New), .first = 1, .second = 2};
  New theirs{.size = sizeof(Old), .second = 7};
  ASSERT_OK(WriteSized(&ours, sizeof ours, &theirs, "info"));
  EXPECT_EQ(theirs.size, sizeof(Old));
  EXPECT_EQ(theirs.first, 1);
  EXPECT_EQ(theirs.second, 7);
}

TEST(ClientArguments, WritingZeroesANewerCallersTail) {
  const Old ours{.size = sizeof(Old), .first = 1};
  New theirs{.size = sizeof(New), .second = 7};
  ASSERT_OK(WriteSized(&ours, sizeof ours, &theirs, "info"));
  EXPECT_EQ(theirs.size, sizeof(New));
  EXPECT_EQ(theirs.first, 1);
  EXPECT_EQ(theirs.second, 0);
}

}  // namespace
}  // namespace expertd::client
