// How a NIC, a port, a GID and a way to register memory are chosen, and how a refusal reads.
#include <arpa/inet.h>
#include <sys/mman.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/transport/verbs/queue_pair.h"
#include "tests/transport/checks.h"

namespace expertd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

verbs::Gid GidOf(int index, const char* address, bool roce_v2) {
  verbs::Gid gid{index, {}, roce_v2};
  inet_pton(AF_INET6, address, gid.bytes.data());
  return gid;
}

/// The table of a ConnectX port with one IPv4 address.
verbs::Port Roce(const std::string& nic, const char* address, bool active = true) {
  return {.nic = nic,
          .number = 1,
          .active = active,
          .ethernet = true,
          .gids = {GidOf(0, "fe80::1", false), GidOf(1, "fe80::1", true), GidOf(2, address, false),
                   GidOf(3, address, true)}};
}

verbs::Port InfiniBand(const std::string& nic) {
  return {.nic = nic, .number = 1, .active = true, .lid = 7, .gids = {GidOf(0, "fe80::9", false)}};
}

std::string Chosen(const std::vector<verbs::Port>& ports, const TransportOptions& options = {},
                   const Whereabouts& whereabouts = {}, const verbs::NcclSettings& nccl = {}) {
  const auto routes = verbs::ChooseRoutes(ports, options, whereabouts, nccl);
  if (!routes.ok()) return std::string(routes.status().message());
  return absl::StrJoin(*routes, " ", [](std::string* text, auto& route) { *text += route.name(); });
}

const std::vector<verbs::Port> kPorts = {
    Roce("mlx5_0", "::ffff:10.0.0.1", false), Roce("mlx5_1", "fe80::2"),
    Roce("mlx5_2", "::ffff:10.0.2.1"), Roce("mlx5_3", "::ffff:10.0.3.1")};

TEST(Route, ItIsTheWorkingPortAndItsRoceV2Address) {
  EXPECT_EQ(Chosen(kPorts), "mlx5_2 port 1 (RoCE v2, GID 3, ::ffff:10.0.2.1)");
  EXPECT_THAT(Chosen(kPorts, {}, {.turn = 1}), HasSubstr("mlx5_3"));
  EXPECT_THAT(Chosen(kPorts, {}, {.host = "10.0.3.1"}), HasSubstr("mlx5_3"));
  EXPECT_EQ(Chosen({kPorts[0], InfiniBand("ibp1")}), "ibp1 port 1 (InfiniBand, LID 7)");
}

TEST(Route, APodTakesItsOwnAddressOnASharedNic) {
  verbs::Port port = Roce("mlx5_0", "::ffff:10.0.0.1");
  port.gids.push_back(GidOf(5, "::ffff:10.1.0.7", true));
  port.gids.push_back(GidOf(7, "::ffff:10.1.0.8", true));
  port.gids.back().ours = true;
  EXPECT_THAT(Chosen({port}), HasSubstr("GID 7"));
}

const verbs::NcclSettings kNccl = {{"NCCL_IB_HCA", "mlx5_2,ibp"},
                                   {"NCCL_IB_GID_INDEX", "1"},
                                   {"NCCL_IB_SL", "3"},
                                   {"NCCL_IB_TC", "0x68"},
                                   {"NCCL_IB_PKEY", "4"}};

auto Settings(const std::vector<verbs::Port>& ports, const TransportOptions& options) {
  const verbs::Route route = verbs::ChooseRoutes(ports, options, {}, kNccl).value()[0];
  return std::tuple(route.port.nic, route.gid.index, route.service_level, route.traffic_class,
                    route.pkey_index);
}

TEST(Route, NcclsVariablesAreTheDefaultsAndOverridesWin) {
  EXPECT_EQ(Settings(kPorts, {}), std::tuple("mlx5_2", 1, 3, 104, 4));
  EXPECT_EQ(Settings({InfiniBand("ibp1")}, {}), std::tuple("ibp1", 0, 3, 0, 4));
  EXPECT_EQ(Settings(kPorts, {{"verbs-device", "mlx5_0,mlx5_3"},
                              {"verbs-port", "1"},
                              {"verbs-gid-index", "2"},
                              {"verbs-service-level", "5"},
                              {"verbs-traffic-class", "106"},
                              {"verbs-pkey-index", "0"}}),
            std::tuple("mlx5_3", 2, 5, 106, 0));
  EXPECT_THAT(Chosen(kPorts, {}, {}, {{"NCCL_IB_GID_INDEX", "-1"}}), HasSubstr("GID 3"));
  EXPECT_THAT(Chosen(kPorts, {}, {}, {{"NCCL_IB_TC", "high"}}),
              HasSubstr("NCCL_IB_TC is \"high\""));
  EXPECT_THAT(Chosen(kPorts, {}, {}, {{"NCCL_IB_HCA", "^mlx5"}}),
              HasSubstr("mlx5_3 port 1 is ruled out by NCCL_IB_HCA=^mlx5"));
}

TEST(Route, NcclsListOfNicsHasPrefixesPortsAndExclusions) {
  for (const char* list : {"", "mlx5", "mlx5_1", "x,=y,mlx5_10:2", "=mlx5_10::0:1", "^=mlx5_1"}) {
    EXPECT_TRUE(verbs::HcaListAdmits(list, "mlx5_10", 2)) << list;
  }
  for (const char* list : {"=mlx5_1", "mlx5_10:1", "^mlx5_1", "^=mlx5_2,mlx5_10", "mlx5_100"}) {
    EXPECT_FALSE(verbs::HcaListAdmits(list, "mlx5_10", 2)) << list;
  }
}

TEST(Route, APortThatDemandsTheGrhGetsItFromBothEnds) {
  const verbs::Route plain{.port = InfiniBand("ibp1")};
  verbs::Route demanding = plain;
  demanding.port.needs_grh = true;
  EXPECT_FALSE(verbs::PathTo(plain, verbs::Address::Of(plain)).is_global);
  EXPECT_TRUE(verbs::PathTo(demanding, verbs::Address::Of(plain)).is_global);
  EXPECT_TRUE(verbs::PathTo(plain, verbs::Address::Of(demanding)).is_global);
}

TEST(Route, TheNicTriesForAsLongAsTheGroupWaitsForALink) {
  const auto board = std::make_unique<Board>();
  const auto exponent = [&](uint64_t seconds, int named = 0) {
    board->timeout_ns = seconds * 1'000'000'000;
    return verbs::TimeoutExponent({.timeout_exponent = named}, *board);
  };
  EXPECT_THAT((std::array{exponent(1), exponent(10), exponent(30), exponent(60), exponent(600),
                          exponent(60, 14)}),
              ElementsAre(16, 18, 19, 20, 20, 14));
}

TEST(Route, ARefusalSaysWhatIsWrongWithEachPort) {
  EXPECT_EQ(Chosen({}), "there is no InfiniBand or RoCE NIC");
  EXPECT_THAT(Chosen(kPorts, {{"verbs-device", "mlx5_0"}}),
              HasSubstr("mlx5_0 port 1 is down; mlx5_1 port 1 is not in --verbs-device mlx5_0"));
  EXPECT_THAT(Chosen(kPorts, {{"verbs-gid-index", "9"}}), HasSubstr("mlx5_2 port 1 has no GID 9"));
  EXPECT_THAT(Chosen(kPorts, {{"verbs-port", "2"}}), HasSubstr("is not --verbs-port 2"));
  EXPECT_EQ(Chosen(kPorts, {{"verbs-service-level", "16"}}),
            "--verbs-service-level takes a number from 0 to 15, not \"16\"");
}

/// A tree like sysfs.
class Topology : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root_.data()), nullptr); }
  ~Topology() override { std::filesystem::remove_all(root_); }

  std::string Add(const std::string& path, int numa_node) const {
    std::filesystem::create_directories(root_ + path);
    std::ofstream(root_ + path + "/numa_node") << numa_node;
    return root_ + path;
  }

  void AddGpu(const std::string& folder, int numa_node) {
    gpus_.push_back(Add(absl::StrCat(folder, "/gpu", gpus_.size()), numa_node));
  }
  /// Their PCI addresses are in the order in which they are added.
  void AddNic(verbs::Port port, double rate, const std::string& folder, int numa_node) {
    port.rate = rate;
    port.device = Add(absl::StrFormat("%s/nic%02d", folder, ports_.size()), numa_node);
    ports_.push_back(std::move(port));
  }
  void AddRoce(int number, double rate, const std::string& folder, int numa_node) {
    AddNic(Roce(absl::StrCat(number), "::ffff:10.0.0.1"), rate, folder, numa_node);
  }

  /// The NICs of each GPU, if its rank is the first of its node.
  std::string Choices(const TransportOptions& options = {}) {
    std::ranges::sort(ports_, {}, &verbs::Port::nic);
    std::vector<std::string> choices;
    for (const std::string& gpu : gpus_) {
      choices.push_back(
          absl::StrJoin(verbs::ChooseRoutes(ports_, options, {gpu, "10.0.0.1", 0, gpus_}).value(),
                        "+", [](std::string* text, auto& route) { *text += route.port.nic; }));
    }
    return absl::StrJoin(choices, " ");
  }

  std::string root_ = testing::TempDir() + "expertd-sysfs-XXXXXX";
  std::vector<std::string> gpus_;
  std::vector<verbs::Port> ports_;
};

TEST_F(Topology, TheNearestNicSharesASwitchOrElseASocket) {
  AddRoce(0, 400, "/pci80", 1);
  AddRoce(1, 400, "/pci00/a", 0);
  AddRoce(2, 200, "/pci00/b", 0);
  AddRoce(3, 100, "/pci00/c", 0);
  for (const char* folder : {"/pci00/a", "/pci00/b", "/pci00/c"}) AddGpu(folder, 0);
  AddGpu("/pci90", 1);
  // Half the rate is still the fabric, and a quarter is not.
  EXPECT_EQ(Choices(), "1 2 1 0");
}

TEST_F(Topology, AFlatMachineLeavesItsEthernetPortAlone) {
  AddNic(Roce("an0", "::ffff:10.0.0.1"), 100, "/vmbus", 0);
  for (int index = 0; index < 8; ++index) {
    AddGpu("/vmbus", index / 4);
    AddNic(InfiniBand(absl::StrCat("ib", index)), 200, "/vmbus", index / 4);
  }
  EXPECT_EQ(Choices(), "ib0 ib1 ib2 ib3 ib4 ib5 ib6 ib7");
  EXPECT_EQ(Choices({{"verbs-device", "ib3/ib2/ib7,ib0/ib1"}}),
            "ib3 ib2 ib7+ib0 ib1 ib3 ib2 ib7+ib0 ib1");
}

TEST_F(Topology, AFrontEndPortOnAGpusSwitchIsNotTaken) {
  int number = 0;
  for (int index = 0; index < 8; ++index) {
    const std::string folder = absl::StrCat("/pci", index / 4, "/switch", index);
    AddGpu(folder, index / 4);
    AddRoce(number++, 400, folder, index / 4);
    if (index % 4 == 1) AddRoce(number++, 200, folder, index / 4);
  }
  EXPECT_EQ(Choices(), "0 1 3 4 5 6 8 9");
  // Beside InfiniBand, not even one that is as fast.
  for (verbs::Port& port : ports_) {
    port.ethernet = port.rate == 200;
    port.rate = 400;
  }
  EXPECT_EQ(Choices(), "0 1 3 4 5 6 8 9");
}

TEST_F(Topology, TheGpusOfASwitchDivideItsNics) {
  const auto switch_of = [](int index) { return absl::StrCat("/pci/switch", index / 2); };
  for (int index = 0; index < 8; ++index) {
    AddGpu(switch_of(index), 0);
    AddRoce(index, 400, switch_of(index), 0);
  }
  EXPECT_EQ(Choices(), "0 1 2 3 4 5 6 7");
  EXPECT_EQ(Choices({{"verbs-nics", "2"}}), "0+1 1+0 2+3 3+2 4+5 5+4 6+7 7+6");
  EXPECT_EQ(Choices({{"verbs-device", "0,2,4,6"}}), "0 0 2 2 4 4 6 6");
}

TEST_F(Topology, EachGpuOfAP5HasFourNics) {
  for (int index = 0; index < 16; ++index) {
    const std::string folder = absl::StrCat("/pci/switch", index / 8);
    if (index % 4 == 0) AddGpu(folder, 0);
    AddRoce(index, 100, folder, 0);
  }
  EXPECT_EQ(Choices(), "0+1+2+3 4+5+6+7 8+9+10+11 12+13+14+15");
}

TEST_F(Topology, NcclsFileFillsInWhatTheEnvironmentLacks) {
  std::ofstream(root_ + "/nccl.conf") << "#NCCL_IB_SL=9\nNCCL_IB_HCA==mlx5_1\r\nNCCL_IB_TC=1\n";
  setenv("NCCL_CONF_FILE", (root_ + "/nccl.conf").c_str(), 1);
  setenv("NCCL_IB_TC", "106", 1);
  verbs::NcclSettings settings = verbs::ReadNcclSettings();
  unsetenv("NCCL_CONF_FILE");
  unsetenv("NCCL_IB_TC");
  EXPECT_EQ(settings["NCCL_IB_HCA"], "=mlx5_1");
  EXPECT_EQ(settings["NCCL_IB_TC"], "106");
  EXPECT_NE(settings["NCCL_IB_SL"], "9");
}

TEST_F(Topology, AThreadIsPinnedToTheNicsCpusIfItMayRunThere) {
  const std::string nic = Add("/pci00/nic/virtio0", 0);
  InParallel(1, [&](int) {
    std::ofstream(root_ + "/pci00/nic/local_cpulist") << "5000-5003";
    EXPECT_EQ(PinNear(pthread_self(), nic), "");
    const int cpu = sched_getcpu();
    std::ofstream(root_ + "/pci00/nic/local_cpulist") << cpu << ",5000-5003";
    EXPECT_EQ(PinNear(pthread_self(), nic), std::to_string(cpu) + ",5000-5003");
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    EXPECT_TRUE(CPU_COUNT(&cpus) == 1 && CPU_ISSET(cpu, &cpus));
  });
}

/// The description of rank 0's transport, or why the ranks cannot start.
std::string Outcome(const char* kind, std::vector<TransportOptions> options,
                    NicAccess access = {}) {
  Network network({"", kind, std::move(options), false, true}, std::move(access));
  Rig rig({.slot_bytes = kMinSlotBytes});
  const absl::Status status = rig.Start(network.opener());
  return status.ok() ? rig.transport(0).description() : std::string(status.message());
}

TEST(Fabric, TcpIsTheDefaultAndBadOptionsAreNamed) {
  EXPECT_EQ(Outcome("fabric", {{}}), "tcp on lo; host memory; 1 proxy thread");
  EXPECT_THAT(Outcome("fabric", {{{"fabric-provider", "pigeon"}}}),
              HasSubstr("no provider pigeon"));
  EXPECT_THAT(Outcome("fabric", {{{"fabric-domain", "eth99"}}}), HasSubstr("on eth99"));
  EXPECT_THAT(Outcome("fabric", {{{"fabric-threads", "3"}}}), HasSubstr("one of 1, 2, 4"));
  EXPECT_THAT(Outcome("fabric", {{{"fabric-memory", "direct"}}}, {.gpu = 0}),
              HasSubstr("cannot reach the window"));
  EXPECT_THAT(Outcome("fabric", {{}, {{"fabric-tags", "message"}}}),
              HasSubstr("the same --fabric"));
}

/// scripts/soft-roce leaves rxe0 down, and GID 0 is link-local.
TEST(Verbs, TheWorkingNicAndGidAreFoundUnaided_rdma) {
  SKIP_WITHOUT_SOFT_ROCE();
  EXPECT_EQ(Outcome("verbs", {{}}),
            "rxe1 port 1 (RoCE v2, GID 1, ::ffff:192.0.2.1); host memory; 1 proxy thread");
  EXPECT_THAT(Outcome("verbs", {{{"verbs-device", "rxe0"}}}), HasSubstr("rxe0 port 1 is down"));
}

TEST(Fabric, TcpBesideAnRdmaNicIsAWarningUnlessItIsAskedFor_rdma) {
  SKIP_WITHOUT_SOFT_ROCE();
  Network network({"", "fabric", {{}, {{"fabric-provider", "tcp"}}}});
  Rig rig({.slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, network.opener());
  EXPECT_THAT(rig.warnings(0), ElementsAre(HasSubstr("rows go over TCP")));
  EXPECT_THAT(rig.warnings(1), ElementsAre());
}

TEST(Verbs, EachWayToRegisterIsTriedInTurnAndReported_rdma) {
  SKIP_WITHOUT_SOFT_ROCE();
  EXPECT_THAT(Outcome("verbs", {{}}, {.gpu = 0, .dma_buf = true}),
              HasSubstr("GPU memory by peer memory (dma-buf: cannot register it"));

  // The kernel refuses a page that is not mapped as it refuses a GPU's without nvidia-peermem.
  Network network({"", "verbs", {{}}, false, true}, {.gpu = 0});
  Rig rig({.slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, [&](const TransportContext& context) {
    std::byte* slots = context.view.window(context.view.rank) + kControlBytes;
    mprotect(slots, kMinSlotBytes, PROT_NONE);
    auto transport = network.opener()(context);
    mprotect(slots, kMinSlotBytes, PROT_READ | PROT_WRITE);
    return transport;
  });
  EXPECT_THAT(rig.transport(0).description(),
              HasSubstr("host bounce buffer (dma-buf: the GPU's driver has none; peer memory: "));
  EXPECT_THAT(rig.warnings(0), ElementsAre(HasSubstr("rows go through host memory")));
  Send(rig, 0, 1, 4096, 1);
  ASSERT_TRUE(rig.Quiet(0));
  EXPECT_TRUE(Received(rig, 1, 0, 4096, 1));
}

}  // namespace
}  // namespace expertd::test
