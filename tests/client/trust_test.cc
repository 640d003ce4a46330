#include "proto/trust.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include <filesystem>
#include <functional>

#include "proto/unix_socket.h"
#include "tests/support/status.h"
#include "tests/support/stranger.h"

namespace expertd::test {
namespace {

namespace fs = std::filesystem;

constexpr auto kDenied = absl::StatusCode::kPermissionDenied;
constexpr uid_t kWorker = 41'001;
constexpr uid_t kBystander = 41'002;

/// A worker of kWorker's judges a daemon of kStranger's, below a folder of root's.
class DaemonTrust : public testing::Test {
 protected:
  void SetUp() override {
    if (geteuid() != 0) GTEST_SKIP() << "only root can make files for other users";
    ASSERT_NE(mkdtemp(top_.data()), nullptr);
    ASSERT_EQ(chmod(top_.c_str(), 0755), 0);
  }
  void TearDown() override { fs::remove_all(top_); }

  std::string At(const std::string& name) const { return fs::path(top_) / name; }

  void Folder(const std::string& name, uid_t owner, mode_t mode) const {
    fs::create_directory(At(name));
    EXPECT_EQ(chown(At(name).c_str(), owner, owner), 0);
    EXPECT_EQ(chmod(At(name).c_str(), mode), 0);
  }
  void Link(const std::string& name, uid_t owner, const std::string& target) const {
    fs::create_symlink(target, At(name));
    EXPECT_EQ(lchown(At(name).c_str(), owner, owner), 0);
  }
  /// Makes the daemon's socket at `name`, and judges it there.
  absl::Status Place(const std::string& name) const {
    EXPECT_TRUE(ListenAs(kStranger, At(name)).valid()) << name;
    return Judge(name);
  }
  absl::Status Judge(const std::string& name) const { return CheckDaemonAt(At(name), parties_); }

  /// Runs `body` in a thread whose mounts no other sees.
  static void WithOwnMounts(const std::function<void()>& body) {
    std::thread([&] {
      if (unshare(CLONE_NEWNS) != 0) GTEST_SKIP() << "there are no mount namespaces here";
      ASSERT_EQ(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
      body();
    }).join();
  }
  static void Bind(const std::string& from, const std::string& to, bool read_only) {
    EXPECT_EQ(mount(from.c_str(), to.c_str(), nullptr, MS_BIND, nullptr), 0);
    if (!read_only) return;
    EXPECT_EQ(mount(nullptr, to.c_str(), nullptr, MS_REMOUNT | MS_BIND | MS_RDONLY, nullptr), 0);
  }

  std::string top_ = "/tmp/expertd-trust-XXXXXX";
  Parties parties_{.daemon = kStranger, .trusted = {0, kWorker}};
};

TEST_F(DaemonTrust, AFolderThatRootOrTheWorkerHasGivenToTheDaemonIsSafe) {
  Folder("service", kStranger, 0755);
  EXPECT_OK(Place("service/s"));
  Folder("scratch", 0, 01777);
  Folder("scratch/mine", kWorker, 0755);
  Folder("scratch/mine/given", kStranger, 0700);
  EXPECT_OK(Place("scratch/mine/given/s"));
}

TEST_F(DaemonTrust, AFolderThatOthersCanWriteIsNotAtAnyDepth) {
  for (const mode_t mode : {01777, 0777, 0775, 01770, 0757, 03777}) {
    const std::string open = std::to_string(mode);
    Folder(open, 0, mode);
    EXPECT_TRUE(Fails(Place(open + "/s"), kDenied,
                      {"uid 41000", "can write to the folder " + At(open), "EXPERTD_DAEMON_UID"}));
    Folder(open + "/taken", kStranger, 0755);
    EXPECT_TRUE(Fails(Place(open + "/taken/s"), kDenied, {At(open)}));
    // Without the sticky bit, anyone can exchange even root's folder for another.
    Folder(open + "/roots", 0, 0755);
    Folder(open + "/roots/given", kStranger, 0755);
    EXPECT_EQ(Place(open + "/roots/given/s").ok(), (mode & S_ISVTX) != 0) << mode;
  }
}

TEST_F(DaemonTrust, AThirdUserMayOwnNothingOnThePath) {
  Folder("home", kBystander, 0755);
  Folder("home/run", kStranger, 0755);
  EXPECT_TRUE(Fails(Place("home/run/s"), kDenied, {At("home") + " belongs to uid 41002"}));
}

TEST_F(DaemonTrust, LinksCountWhereTheyLieAndWhereTheyLead) {
  Folder("service", kStranger, 0755);
  Folder("scratch", 0, 01777);
  Folder("scratch/taken", kStranger, 0755);
  ASSERT_OK(Place("service/s"));
  ASSERT_FALSE(Place("scratch/taken/s").ok());

  Link("scratch/roots", 0, "../service");
  EXPECT_OK(Judge("scratch/roots/s"));
  Link("scratch/planted", kStranger, At("service"));
  EXPECT_TRUE(Fails(Judge("scratch/planted/s"), kDenied, {"planted"}));
  Link("astray", 0, At("scratch/taken/s"));
  EXPECT_TRUE(Fails(Judge("astray"), kDenied, {"taken"}));
  EXPECT_TRUE(Fails(Judge("scratch/taken/../../service/s"), kDenied, {"taken"}));
  Link("loop", 0, "loop");
  EXPECT_TRUE(Fails(Judge("loop"), kDenied, {"cannot follow"}));
}

TEST_F(DaemonTrust, ASafePathDoesNotVouchForWhoeverAnsweredEarlier) {
  Folder("service", 0, 0755);
  ASSERT_TRUE(ListenAs(0, At("service/s")).valid());
  EXPECT_TRUE(Fails(Judge("service/s"), kDenied, {"not its socket"}));
}

TEST_F(DaemonTrust, ATrustedUsersDaemonMayBeAnywhere) {
  Folder("open", kBystander, 0777);
  parties_.trusted.push_back(kStranger);
  EXPECT_OK(Place("open/s"));
}

TEST_F(DaemonTrust, UnmappedUsersOwnTheSystemsFoldersButNothingInScratch) {
  parties_.unmapped = kBystander;
  Folder("run", kBystander, 0755);
  Folder("run/service", kStranger, 0755);
  EXPECT_OK(Place("run/service/s"));

  parties_.unmapped = kStranger;
  Folder("scratch", kStranger, 01777);
  Folder("scratch/taken", kStranger, 0755);
  EXPECT_TRUE(Fails(Place("scratch/taken/s"), kDenied, {"user namespace"}));
}

TEST_F(DaemonTrust, AnOpenFolderIsSafeOnlyAsAPodsVolume) {
  Folder("volume", 0, 03777);
  Folder("writable", 0, 0755);
  Folder("read_only", 0, 0755);
  Folder("run", 0, 0755);
  Folder("run/expertd", 0, 0755);
  ASSERT_FALSE(Place("volume/s").ok());
  WithOwnMounts([&] {
    Bind(At("volume"), At("read_only"), true);
    EXPECT_OK(Judge("read_only/s"));
    Bind(At("run"), "/run", false);
    Bind(At("volume"), "/run/expertd", false);
    EXPECT_TRUE(Fails(Judge("/run/expertd/s"), kDenied));

    parties_.in_other_container = true;
    EXPECT_OK(Judge("/run/expertd/s"));
    Bind(At("volume"), At("writable"), false);
    EXPECT_TRUE(Fails(Judge("writable/s"), kDenied));
    Bind(At("volume"), "/tmp", true);
    EXPECT_TRUE(Fails(Judge("/tmp/s"), kDenied));
  });
}

TEST_F(DaemonTrust, TheDaemonsFolderMayBeMountedIntoScratch) {
  Folder("service", kStranger, 0755);
  Folder("scratch", 0, 01777);
  Folder("scratch/mounted", 0, 0755);
  ASSERT_OK(Place("service/s"));
  WithOwnMounts([&] {
    Bind(At("service"), At("scratch/mounted"), false);
    EXPECT_OK(Judge("scratch/mounted/s"));
  });
}

TEST_F(DaemonTrust, TheEnvironmentNamesMoreUsers) {
  Folder("scratch", 0, 01777);
  const Fd listener = ListenAs(kStranger, At("scratch/s"));
  const sockaddr_un address = UnixAddress(At("scratch/s")).value();
  const Fd connection(socket(AF_UNIX, SOCK_STREAM, 0));
  ASSERT_EQ(connect(connection.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
            0);
  const auto with = [&](const char* users) {
    setenv("EXPERTD_DAEMON_UID", users, 1);
    absl::Status status = CheckDaemon(connection, At("scratch/s"));
    unsetenv("EXPERTD_DAEMON_UID");
    return status;
  };
  EXPECT_TRUE(Fails(with("7"), kDenied, {"EXPERTD_DAEMON_UID=41000"}));
  EXPECT_OK(with("7,41000"));
  EXPECT_TRUE(Fails(with("alice"), absl::StatusCode::kInvalidArgument, {"alice"}));
}

}  // namespace
}  // namespace expertd::test
