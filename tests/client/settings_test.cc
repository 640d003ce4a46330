#include "client/settings.h"

#include <cstdlib>
#include <cstring>

#include "tests/support/status.h"

namespace expertd::client {
namespace {

using test::Fails;

class ClientSettings : public testing::Test {
 protected:
  void SetUp() override { ClearEnvironment(); }
  void TearDown() override { ClearEnvironment(); }

  static void ClearEnvironment() {
    unsetenv("EXPERTD_PLACEMENT");
    unsetenv("EXPERTD_SOCKET");
  }

  /// The outcome with one 32-bit field changed, as only C could change an enumeration.
  template <class Field>
  absl::Status With(Field expertd_join_options::*field, int32_t value) const {
    expertd_join_options options = options_;
    std::memcpy(&(options.*field), &value, sizeof value);
    return MakeSettings(options).status();
  }

  expertd_join_options options_{.group = "g", .rank = 1, .ranks = 2};
};

TEST_F(ClientSettings, ArgumentOverridesTheEnvironmentsSocket) {
  EXPECT_EQ(MakeSettings(options_).value().socket, "/run/expertd/expertd.sock");
  setenv("EXPERTD_SOCKET", "variable", 1);
  EXPECT_EQ(MakeSettings(options_).value().socket, "variable");
  options_.socket = "argument";
  EXPECT_EQ(MakeSettings(options_).value().socket, "argument");
}

TEST_F(ClientSettings, EnvironmentOverridesThePlacement) {
  options_.placement = EXPERTD_PLACEMENT_DAEMON;
  for (const auto& [name, placement] : {std::pair{"", EXPERTD_PLACEMENT_DAEMON},
                                        {"auto", EXPERTD_PLACEMENT_AUTO},
                                        {"inline", EXPERTD_PLACEMENT_INLINE},
                                        {"daemon", EXPERTD_PLACEMENT_DAEMON}}) {
    setenv("EXPERTD_PLACEMENT", name, 1);
    EXPECT_EQ(MakeSettings(options_).value().options.placement, placement) << name;
  }
  setenv("EXPERTD_PLACEMENT", "demon", 1);
  EXPECT_TRUE(Fails(MakeSettings(options_), {"EXPERTD_PLACEMENT", "demon", "inline"}));
}

TEST_F(ClientSettings, NumbersOutOfRangeAreNamed) {
  EXPECT_TRUE(Fails(With(&expertd_join_options::rank, 2), {"`rank` is 2", "0 to 1"}));
  EXPECT_TRUE(Fails(With(&expertd_join_options::rank, -1), {"`rank` is -1"}));
  EXPECT_TRUE(Fails(With(&expertd_join_options::ranks, 0), {"ranks"}));
  EXPECT_TRUE(Fails(With(&expertd_join_options::backend, 2), {"`backend` is 2"}));
  EXPECT_TRUE(Fails(With(&expertd_join_options::placement, 3), {"`placement` is 3"}));
  EXPECT_TRUE(Fails(With(&expertd_join_options::entry, -1), {"`entry` is -1"}));
  options_.timeout_ms = -1;
  EXPECT_TRUE(Fails(MakeSettings(options_), {"`timeout_ms` is -1"}));
}

TEST_F(ClientSettings, NameHasFromOneTo128Bytes) {
  const std::string name(129, 'n');
  options_.group = name.c_str() + 1;
  EXPECT_OK(MakeSettings(options_));
  for (const char* bad : {name.c_str(), "", static_cast<const char*>(nullptr)}) {
    options_.group = bad;
    EXPECT_TRUE(Fails(MakeSettings(options_), absl::StatusCode::kInvalidArgument, {"group`"}));
  }
}

}  // namespace
}  // namespace expertd::client
