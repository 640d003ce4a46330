// The engine's side, with a library that stands in for NCCL. It needs no GPU.
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/transport/gin/communicator.h"
#include "daemon/transport/gin/members.h"
#include "daemon/transport/gin/probe.h"
#include "daemon/transport/gin/settings.h"
#include "tests/gin/fake_nccl.h"
#include "tests/support/daemon.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

using gin::Communicator;
using gin::Library;

constexpr absl::Duration kShort = absl::Milliseconds(100);
constexpr absl::Duration kLong = absl::Minutes(1);

bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = SteadyNow() + kLong;
  while (!condition()) {
    if (SteadyNow() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

class GinHost : public testing::Test {
 protected:
  GinHost() { std::construct_at(&fake_); }

  absl::StatusOr<std::unique_ptr<Communicator>> Create(absl::Duration limit = kLong,
                                                       absl::Duration close_limit = kLong) {
    EXPERTD_ASSIGN_OR_RETURN(const Library library, Library::Load(path_));
    return Communicator::Create(library,
                                {.ids = {{}, {}},
                                 .window = window_,
                                 .select_device = absl::OkStatus,
                                 .close_limit = close_limit},
                                SteadyNow() + limit);
  }

  const std::string path_ = ProgramPath("../lib/libfake_nccl.so");
  FakeNccl& fake_ = *static_cast<FakeNccl*>(dlsym(dlopen(path_.c_str(), RTLD_NOW), "fake_nccl"));
  const Mapping window_ = std::make_shared<std::byte>();
};

TEST_F(GinHost, AnEarlierReleaseIsRefusedWithBothVersions) {
  const std::string built = absl::StrCat(NCCL_MAJOR, ".", NCCL_MINOR, ".", NCCL_PATCH);
  for (const auto& [code, text] : {std::pair{22703, "2.27.3"}, {2804, "2.8.4"}}) {
    fake_.version = code;
    EXPECT_TRUE(Fails(Library::Load(path_), {text, built}));
  }
}

TEST_F(GinHost, ALaterReleaseServesOnlyABuildWhoseQueuesItCanLayOut) {
  EXPECT_TRUE(gin::IsCompatible(23007, 23207));
  EXPECT_FALSE(gin::IsCompatible(23007, 23005));
  EXPECT_FALSE(gin::IsCompatible(22809, 23007));
  fake_.version = 29901;
  const absl::StatusOr<Library> library = Library::Load(path_);
  EXPECT_EQ(library.ok(), NCCL_VERSION_CODE >= 23005);
  EXPECT_TRUE(library.ok() ? library->version == 29901 : Fails(library, {"2.99.1"}));
}

TEST_F(GinHost, PortsWithSmallPacketsAreRefusedUnlessNcclsProxyIsChosen) {
  verbs::Route route{.port = {.nic = "mlx5_3", .number = 1, .mtu = IBV_MTU_1024}};
  EXPECT_TRUE(Fails(gin::CheckMtu(route, {}), {"mlx5_3 port 1", "1024", "NCCL_GIN_TYPE=2"}));
  EXPECT_OK(gin::CheckMtu(route, "2"));
  route.port.mtu = IBV_MTU_4096;
  EXPECT_OK(gin::CheckMtu(route, {}));
}

TEST_F(GinHost, MissingOrForeignLibraryIsNamed) {
  EXPECT_TRUE(Fails(Library::Load("libno-such-nccl.so"), {"libno-such-nccl.so", "--gin-library"}));
  EXPECT_TRUE(Fails(Library::Load("libm.so.6"), {"libm.so.6 has no ncclGetVersion"}));
}

TEST_F(GinHost, CpuBackendIsRefused) {
  ASSERT_OK_AND_ASSIGN(const auto backend, Backend::Open(BackendKind::kCpu));
  EXPECT_TRUE(Fails(gin::Probe(*backend, {{gin::kLibraryOption, path_}}), {"CUDA backend"}));
}

TEST_F(GinHost, MembersAreTheRanksWithAddresses) {
  const std::vector<std::string> endpoint_addresses{"", gin::AddressFor({"one"}), "",
                                                    gin::AddressFor({"three"})};
  ASSERT_OK_AND_ASSIGN(const gin::Members members, gin::Members::From(endpoint_addresses));
  EXPECT_EQ(members.ranks, (std::vector{1, 3}));
  EXPECT_STREQ(members.ids.at(1).internal, "three");
  const std::string newer = "29901" + endpoint_addresses[1].substr(endpoint_addresses[1].find(' '));
  EXPECT_TRUE(Fails(gin::Members::From(std::vector{endpoint_addresses[1], newer}),
                    {"rank 1", "2.99.1", gin::VersionText(NCCL_VERSION_CODE)}));
  EXPECT_TRUE(
      Fails(gin::Members::From(std::vector{endpoint_addresses[1].substr(0, 30)}), {"rank 0"}));
}

TEST_F(GinHost, QueueDepthIsTheLeastThatIsSet) {
  EXPECT_TRUE(
      Fails(gin::Settings::From({{gin::kDepthOption, "4"}}), {"--gin-queue-depth", "8 to"}));
  setenv("NCCL_GIN_PROXY_QUEUE_SIZE", "64", 1);
  EXPECT_EQ(gin::Settings::From({}).value().queue_depth, 64);
  EXPECT_EQ(gin::Settings::From({{gin::kDepthOption, "32"}}).value().queue_depth, 32);
  unsetenv("NCCL_GIN_PROXY_QUEUE_SIZE");
}

TEST_F(GinHost, ReportsABackgroundErrorAndReleasesAll) {
  ASSERT_OK_AND_ASSIGN(auto communicator, Create());
  EXPECT_EQ(fake_.objects, 3);
  EXPECT_OK(communicator->error());
  fake_.state = ncclRemoteError;
  EXPECT_TRUE(Eventually([&] { return !communicator->error().ok(); }));
  communicator.reset();
  EXPECT_EQ(fake_.objects, 0);
  EXPECT_EQ(window_.use_count(), 1);
}

TEST_F(GinHost, NetworkWithoutGinIsRefused) {
  fake_.fails = FakeNccl::kStartGin;
  EXPECT_TRUE(Fails(Create(), {"cannot start GIN: fake error: fake warning"}));
  fake_.makes_window = false;
  EXPECT_TRUE(Fails(Create(), {"no GIN"}));
}

TEST_F(GinHost, CallThatNeverEndsIsAborted) {
  for (const auto call : {FakeNccl::kInit, FakeNccl::kRegister, FakeNccl::kStartGin}) {
    fake_.lingers = call;
    EXPECT_TRUE(Fails(Create(kShort), absl::StatusCode::kDeadlineExceeded));
    EXPECT_EQ(window_.use_count(), 1);
  }
  fake_.lingers = FakeNccl::kNone;
  EXPECT_OK(Create());
}

TEST_F(GinHost, CallThatBlocksIsLeftBehindWithTheWindow) {
  for (const auto call : {FakeNccl::kInit, FakeNccl::kAbort}) {
    fake_.blocks = call;
    EXPECT_EQ(Create(call == FakeNccl::kInit ? kShort : kLong, kShort).ok(),
              call == FakeNccl::kAbort);
    EXPECT_EQ(window_.use_count(), 2);
    EXPECT_TRUE(Fails(Create(kShort), {"stuck"}));
    fake_.blocks = FakeNccl::kNone;
    EXPECT_OK(Create());
  }
}

}  // namespace
}  // namespace expertd::test
