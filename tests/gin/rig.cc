#include "tests/gin/rig.h"

#include <sys/mman.h>

#include <cstdlib>
#include <numeric>

#include "base/clock.h"
#include "tests/support/daemon.h"
#include "tests/support/mps.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

std::shared_ptr<void> SharedPages(size_t bytes) {
  return {mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0),
          [bytes](void* pages) { munmap(pages, bytes); }};
}

}  // namespace

void Rig::Run(int ranks, const std::function<void(Rig&)>& body) {
  // Ranks die in these tests.
  if (UsesMps()) GTEST_SKIP() << "skipped: no GPU without MPS";
  const std::shared_ptr<void> endpoint_addresses = SharedPages(sizeof(EndpointAddresses));
  RunWorkers(ranks,
             [&](Worker& worker) {
               setenv("NCCL_NET_PLUGIN", ProgramPath("../lib/libnccl-net-loopback.so").c_str(), 1);
               setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
               auto backend = Backend::Open(BackendKind::kCuda);
               if (!backend.ok() && std::getenv("EXPERTD_REQUIRE_GPU") == nullptr) {
                 GTEST_SKIP() << "skipped: no GPU: " << backend.status().message();
               }
               ASSERT_OK(backend);
               Rig rig(worker, *static_cast<EndpointAddresses*>(endpoint_addresses.get()),
                       *std::move(backend));
               ASSERT_OK(rig.Start());
               body(rig);
             },
             {.may_kill = false});
}

absl::Status Rig::Start() {
  const WindowLayout layout{.ranks = worker_.ranks(),
                            .slot_bytes = AlignUp(kRangeBytes, kSlotAlignment),
                            .nodes = worker_.ranks()};
  View view{.window_bytes = layout.bytes(),
            .layout = layout,
            .rank = rank(),
            .ranks_before = rank(),
            .ranks_behind = layout.ranks - rank() - 1};
  EXPERTD_ASSIGN_OR_RETURN(window_fd_, backend_->CreateShared(view.window_bytes));
  const int fd = window_fd_.get();
  EXPERTD_ASSIGN_OR_RETURN(window_, backend_->MapShared({&fd, 1}, view.window_bytes));
  view.SetWindows(window_.get());
  board_page_ = SharedPages(kBoardBytes);
  EXPERTD_ASSIGN_OR_RETURN(pinned_board_, backend_->Pin(board_page_.get(), kBoardBytes));
  view.board = At<Board>(pinned_board_.get(), 0);
  EXPERTD_ASSIGN_OR_RETURN(result_, backend_->Allocate(sizeof(StepResult)));
  EXPERTD_ASSIGN_OR_RETURN(stream_, backend_->CreateStream());
  context_.emplace(TransportContext{
      .backend = *backend_,
      .view = view,
      .board = *static_cast<Board*>(board_page_.get()),
      .window_fd = fd,
      .on_link_error = [this](int peer, const absl::Status&) { lost_ |= 1U << peer; }});
  board().timeout_ns = 20'000'000'000;
  EXPERTD_RETURN_IF_ERROR(gpu::Device::Load(StepKernel()));
  EXPERTD_ASSIGN_OR_RETURN(library_, gin::Library::Load(gin::Settings().library));
  return absl::OkStatus();
}

absl::Status Rig::Connect(uint32_t members, uint32_t absent, absl::Duration limit) {
  Disconnect();
  // Each rank is a node.
  std::vector<int> node_starts(worker_.ranks() + 1);
  std::iota(node_starts.begin(), node_starts.end(), 0);
  EXPERTD_RETURN_IF_ERROR(
      InitializeWindow(*backend_, context_->view, 0, {.node_starts = node_starts}));
  if ((members >> rank() & 1) != 0) {
    EXPERTD_ASSIGN_OR_RETURN(const ncclUniqueId id, library_.NewId());
    gin::AddressFor(id).copy(endpoint_addresses_[rank()].data(),
                             endpoint_addresses_[rank()].size() - 1);
  }
  Meet();
  std::vector<std::string> endpoint_addresses(worker_.ranks());
  for (size_t peer = 0; peer < endpoint_addresses.size(); ++peer) {
    if ((members >> peer & 1) != 0) endpoint_addresses[peer] = endpoint_addresses_[peer].data();
  }
  if (((members & ~absent) >> rank() & 1) != 0) {
    EXPERTD_ASSIGN_OR_RETURN(
        network_,
        gin::Network::Connect(*context_, library_, endpoint_addresses, SteadyNow() + limit));
  }
  Meet();
  return absl::OkStatus();
}

Fault Rig::Do(const Step& step) {
  void* stream = stream_.get();
  const std::byte* address = result_.get();
  StepResult result{};
  EXPECT_OK(backend_->Fill(result_.get(), 0, sizeof result, stream));
  EXPECT_OK(gpu::Device::Launch(StepKernel(), kMaxStepRanks, static_cast<cudaStream_t>(stream),
                                false, {&context_->view, &network_->port(), &step, &address}));
  // A copy to pageable memory would wait for the kernel inside the driver, and hold up the plugin.
  EXPECT_OK(backend_->Synchronize(stream));
  EXPECT_OK(backend_->Copy(&result, address, sizeof result, stream));
  EXPECT_OK(backend_->Synchronize(stream));
  EXPECT_EQ(result.wrong_words, 0) << "on lane " << step.lane << " in round " << step.round;
  return Revocation{result.revocation}.fault();
}

bool Rig::HasArrived(int lane, int source, int pieces) {
  std::vector<uint64_t> words(pieces * kPieceBytes / sizeof(uint64_t));
  EXPECT_OK(backend_->Copy(words.data(), window_.get() + RangeOf(lane, source),
                           pieces * kPieceBytes, stream_.get()));
  EXPECT_OK(backend_->Synchronize(stream_.get()));
  uint64_t index = 0;
  return std::ranges::all_of(
      words, [&](uint64_t word) { return word == WordOf(1, lane, source, index++); });
}

}  // namespace expertd::test
