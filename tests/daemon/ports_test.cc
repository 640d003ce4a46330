// The peer port, the metrics port and the local sockets under loads that are meant to stop them.

#include <sys/resource.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "daemon/admin/scrape_visit.h"
#include "daemon/common/tcp_port.h"
#include "proto/unix_socket.h"
#include "tests/daemon/fixture.h"
#include "tests/daemon/program.h"
#include "tests/daemon/tcp.h"
#include "tests/support/cluster.h"

namespace expertd::test {
namespace {

constexpr int kDescriptors = 200;

bool IsClosed(const Fd& connection) {
  pollfd end{.fd = connection.get(), .events = POLLRDHUP};
  return poll(&end, 1, 0) == 1;
}

TEST(TcpPortTest, ClosesTheOldestStrangersAndKeepsThoseItTrusts) {
  ASSERT_OK_AND_ASSIGN(const auto port, TcpPort::Bind("127.0.0.1", 0));
  port->Serve(
      [](int socket) -> int16_t {
        char byte = 0;
        return read(socket, &byte, 1) == 1 && write(socket, &byte, 1) == 1 ? POLLIN : 0;
      },
      4);
  std::vector<Fd> clients;
  for (int i = 0; i < 7; ++i) {
    const Fd& client = clients.emplace_back(Dial(absl::StrCat(":", port->port()), "x"));
    char echo = 0;
    ASSERT_EQ(read(client.get(), &echo, 1), 1);
    sockaddr_in own{};
    socklen_t bytes = sizeof own;
    getsockname(client.get(), reinterpret_cast<sockaddr*>(&own), &bytes);
    if (i == 0) port->Trust("127.0.0.1", ntohs(own.sin_port));
  }
  EXPECT_TRUE(Eventually([&] { return IsClosed(clients[1]) && IsClosed(clients[2]); }));
  for (const int kept : {0, 3, 4, 5, 6}) EXPECT_FALSE(IsClosed(clients[kept])) << kept;
}

TEST(ScrapeTest, IsAnsweredBesideReadersThatTakeNothing) {
  auto page = std::make_shared<const std::string>(8 << 20, 'm');
  ASSERT_OK_AND_ASSIGN(const auto port, TcpPort::Bind("127.0.0.1", 0));
  port->Serve(ScrapeVisit([&](absl::Time /*asked*/) { return page; }), 4);
  const std::string address = absl::StrCat(":", port->port());
  std::vector<Fd> slow(8);
  for (Fd& reader : slow) reader = Dial(address, "GET /metrics HTTP/1.1\r\n\r\n");
  EXPECT_TRUE(absl::EndsWith(Scrape(address), "\r\n\r\n" + *page));

  const auto answer = [&](const std::string& request) { return Hear(Dial(address, request)); };
  EXPECT_TRUE(absl::EndsWith(answer("HEAD /metrics?a=b HTTP/1.0\n\n"), "Length: 8388608\r\n\r\n"));
  EXPECT_TRUE(absl::StartsWith(answer("GET / HTTP/1.0\r\n\r\n"), "HTTP/1.1 404"));
  EXPECT_TRUE(absl::StartsWith(answer("\xff\n\n"), "HTTP/1.1 405"));
  EXPECT_EQ(answer(std::string(20'000, 'x')), "");
}

/// Two daemons, of which the first is the rendezvous and has few descriptors.
class PortsTest : public testing::Test {
 protected:
  void SetUp() override {
    const auto prefix = [](int node) {
      return node == 0
                 ? std::vector<std::string>{"prlimit", absl::StrCat("--nofile=", kDescriptors)}
                 : std::vector<std::string>();
    };
    ASSERT_OK_AND_ASSIGN(
        cluster_, Cluster::Start(2, {.flags = {"--metrics", "127.0.0.1:0"}, .prefix = prefix}));
    ASSERT_OK_AND_ASSIGN(const auto status, Stub(target().socket()).Call(v1::StatusRequest()));
    metrics_ = status.metrics_address();
  }
  void TearDown() override {
    if (cluster_ == nullptr) return;
    EXPECT_OK(cluster_->Stop());
    if (HasFailure()) ADD_FAILURE() << cluster_->Log();
  }

  Daemon& target() const { return cluster_->node(0); }

  absl::Status FormGroup() const {
    Stub first(target().socket());
    Stub second(cluster_->node(1).socket());
    auto other = std::async(std::launch::async, [&] { return second.Call(JoinOf("g", 1, 2)); });
    EXPERTD_RETURN_IF_ERROR(first.Call(JoinOf("g", 0, 2)).status());
    return other.get().status();
  }

  std::unique_ptr<Cluster> cluster_;
  std::string metrics_;
};

TEST_F(PortsTest, ServeBesideMoreIdleConnectionsThanThereAreDescriptors) {
  std::vector<Fd> idle;
  for (int i = 0; i < kDescriptors; ++i) {
    // Some say nothing, and some stop halfway.
    idle.push_back(Dial(cluster_->address(0), i % 2 == 0 ? "" : "PRI * HTTP/2.0\r\n"));
    idle.push_back(Dial(metrics_, i % 2 == 0 ? "" : "GET /met"));
  }
  EXPECT_TRUE(absl::StrContains(Scrape(metrics_), "\nexpertd_groups 0"));
  EXPECT_OK(FormGroup());
  EXPECT_LT(target().Log().size(), 16 << 10);
}

TEST_F(PortsTest, RecoverFromATimeWithoutDescriptors) {
  ASSERT_OK_AND_ASSIGN(const sockaddr_un address, UnixAddress(target().socket()));
  rlimit limit{.rlim_cur = 3, .rlim_max = kDescriptors};
  ASSERT_EQ(prlimit(target().pid(), RLIMIT_NOFILE, &limit, nullptr), 0);
  const Fd peer = Dial(cluster_->address(0), "PRI");
  const Fd scrape = Dial(metrics_, "GET /metrics HTTP/1.0\r\n\r\n");
  EXPECT_EQ(TryConnect(address), 0);
  for (const std::string& port : {cluster_->address(0), metrics_}) {
    const std::string words = port.substr(port.rfind(':') + 1) + ", connections must wait";
    EXPECT_TRUE(Eventually([&] { return absl::StrContains(target().Log(), words); })) << words;
  }

  limit.rlim_cur = kDescriptors;
  ASSERT_EQ(prlimit(target().pid(), RLIMIT_NOFILE, &limit, nullptr), 0);
  EXPECT_TRUE(absl::StartsWith(Hear(scrape), "HTTP/1.1 200"));
  EXPECT_TRUE(Eventually([&] { return Stub(target().socket()).Call(v1::StatusRequest()).ok(); }));
  EXPECT_OK(FormGroup());
}

TEST_F(PortsTest, LocalConnectionsThatTakeAllDescriptorsFailTheStatusUntilTheyClose) {
  ASSERT_OK_AND_ASSIGN(const sockaddr_un address, UnixAddress(target().socket()));
  std::vector<Fd> idle(kDescriptors);
  for (Fd& fd : idle) {
    fd = Fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    ASSERT_EQ(connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  }
  EXPECT_TRUE(Fails(Stub(target().socket()).Call(v1::StatusRequest()), Code::kUnavailable));
  idle.clear();
  EXPECT_TRUE(Eventually([&] { return UsageOf(target().pid()).fds < kDescriptors / 2; }));
  EXPECT_OK(FormGroup());
}

}  // namespace
}  // namespace expertd::test
