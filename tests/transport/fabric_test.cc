// `fabric` over the providers of real clusters, as far as fabric_model/ stands in for them.
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include <cstring>

#include "daemon/transport/fabric/library.h"
#include "daemon/transport/kinds.h"
#include "tests/transport/checks.h"

namespace expertd::test {
namespace {

using fabric::Rule;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class Modelled : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_STAND_IN();
    std::construct_at(FabricModel());
    model_ = FabricModel();
  }
  void TearDown() override {
    if (model_ != nullptr) std::construct_at(model_);
  }

  static Way Over(const char* provider, TransportOptions options = {}) {
    options["fabric-provider"] = provider;
    return {"", "fabric", {options}, false, true};
  }

  static void ExpectDelivery(const Rig& rig, uint64_t bytes) {
    Send(rig, 0, 1, bytes, 1);
    ASSERT_TRUE(rig.Raise(0, 1, 1) && rig.Quiet(0));
    EXPECT_THAT(rig.link_errors(0), IsEmpty());
    EXPECT_TRUE(Received(rig, 1, 0, bytes, 1));
  }

  fabric::Model* model_ = nullptr;
};

struct Case {
  const char* name;
  const char* provider;
  Rule rule;
};
std::ostream& operator<<(std::ostream& out, const Case& which) { return out << which.name; }

class ModelledRule : public Modelled, public testing::WithParamInterface<Case> {};

/// One rule at a time, so that no breach hides another. The contract's tests run with all of them.
TEST_P(ModelledRule, IsKept) {
  model_->enforced = 1 << GetParam().rule | 1 << Rule::kBasics;
  RigShape shape{.nodes = {1, 127}, .slot_bytes = kMinSlotBytes};
  for (int rank = 2; rank < 128; ++rank) shape.masked.push_back(rank);
  Network network(Over(GetParam().provider), kDirectGpu);
  Rig rig(shape);
  ASSERT_STARTS(rig, network.opener(), absl::Seconds(20));
  EXPECT_THAT(rig.transport(0).description(), HasSubstr("GPU memory by"));
  ExpectDelivery(rig, 4096);
  EXPECT_EQ(model_->breaches[GetParam().rule] + model_->breaches[Rule::kBasics], 0);
}

/// Sends from a GPU with the settings of release 0.2.0, as far as the provider lets it. That suits
/// `tcp`: no CUDA context, a wait object, a queue of fixed size, no option, and a bare address.
void SendCarelessly(const char* provider) {
  using expertd::fabric::Info;
  using expertd::fabric::Owned;
  const expertd::fabric::Library& library = *expertd::fabric::Library::Load().value();
  const Info hints(library.dupinfo(nullptr), library.freeinfo);
  hints->caps = FI_RMA | FI_HMEM;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                                FI_MR_ENDPOINT | FI_MR_HMEM;
  hints->fabric_attr->prov_name = strdup(provider);
  fi_info* first = nullptr;
  if (library.getinfo(FI_VERSION(1, 18), nullptr, nullptr, 0, hints.get(), &first) != 0) return;
  const Info info(first, library.freeinfo);

  fid_fabric* fabric = nullptr;
  ASSERT_EQ(library.fabric(first->fabric_attr, &fabric, nullptr), 0);
  const Owned<fid_fabric> owned_fabric(fabric);
  fid_domain* domain = nullptr;
  ASSERT_EQ(fi_domain(fabric, first, &domain, nullptr), 0);
  const Owned<fid_domain> owned_domain(domain);
  fi_av_attr ranks{.count = 128};
  fid_av* table = nullptr;
  ASSERT_EQ(fi_av_open(domain, &ranks, &table, nullptr), 0);
  const Owned<fid_av> owned_table(table);
  fi_cq_attr shape{.size = 8192, .format = FI_CQ_FORMAT_DATA, .wait_obj = FI_WAIT_FD};
  fid_cq* queue = nullptr;
  if (fi_cq_open(domain, &shape, &queue, nullptr) != 0) return;
  const Owned<fid_cq> owned_queue(queue);
  fid_ep* endpoint = nullptr;
  ASSERT_EQ(fi_endpoint(domain, first, &endpoint, nullptr), 0);
  const Owned<fid_ep> owned_endpoint(endpoint);
  ASSERT_EQ(fi_ep_bind(endpoint, &table->fid, 0), 0);
  if (fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | FI_RECV) != 0) return;
  ASSERT_EQ(fi_enable(endpoint), 0);

  uint64_t row = 0;
  const iovec from{&row, sizeof row};
  const fi_mr_attr memory{
      .mr_iov = &from, .iov_count = 1, .access = FI_WRITE, .iface = FI_HMEM_CUDA};
  fid_mr* region = nullptr;
  if (fi_mr_regattr(domain, &memory, 0, &region) != 0) return;
  const Owned<fid_mr> owned_region(region);
  void* descriptor = fi_mr_desc(region);
  const fi_rma_iov to{.len = sizeof row};
  const fi_msg_rma write{&from, &descriptor, 1, 0, &to, 1};
  EXPECT_EQ(fi_writemsg(endpoint, &write, 0), -FI_EINVAL);
}

class ModelledBreach : public ModelledRule {};

/// Otherwise IsKept could pass because the stand-in notices nothing.
TEST_P(ModelledBreach, IsNoticed) {
  model_->enforced = 1 << GetParam().rule;
  SendCarelessly(GetParam().provider);
  EXPECT_EQ(model_->breaches[GetParam().rule], 1);
}

const auto kProvidersRules = testing::Values(
    Case{"efa_context", "efa", Rule::kCudaContext},
    Case{"efa_cuda_calls", "efa", Rule::kNoCudaCalls}, Case{"efa_dma_buf", "efa", Rule::kDmaBuf},
    Case{"efa_completions", "efa", Rule::kRoomForCompletions},
    Case{"efa_wait_object", "efa", Rule::kNoWaitObject},
    Case{"cxi_context", "cxi", Rule::kCudaContext}, Case{"cxi_pinning", "cxi", Rule::kNoPinning});
INSTANTIATE_TEST_SUITE_P(Each, ModelledBreach, kProvidersRules, testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Each, ModelledRule, kProvidersRules, testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Basic, ModelledRule,
                         testing::Values(Case{"cxi_basics", "cxi", Rule::kBasics}),
                         testing::PrintToStringParamName());

/// A decode step sends a peer less than one large write.
TEST_F(Modelled, EachNicCarriesAShareOfOnePut) {
  constexpr uint64_t kBytes = 900'000;
  Network network(Over("efa"), kDirectGpu);
  Rig rig({});
  ASSERT_STARTS(rig, network.opener());
  EXPECT_EQ(rig.transport(0).description(),
            "efa on efa0 and efa on efa1; GPU memory by dma-buf; 1 proxy thread");
  ExpectDelivery(rig, kBytes);
  for (const auto& bytes : model_->written_bytes) EXPECT_NEAR(bytes, kBytes / 2.0, kBytes / 20.0);
  EXPECT_THAT(rig.warnings(0), IsEmpty());
}

TEST_F(Modelled, AGpuWithoutDmaBufIsRegisteredByItsAddress) {
  Network network(Over("cxi", {{"fabric-domain", "cxi1"}}), {.gpu = 0});
  Rig rig({.slot_bytes = kMinSlotBytes});
  ASSERT_STARTS(rig, network.opener());
  EXPECT_THAT(rig.transport(0).description(),
              HasSubstr("cxi on cxi1; GPU memory by its address (dma-buf: "));
  ExpectDelivery(rig, 4096);
}

TEST_F(Modelled, ABounceBesideAnRdmaNicIsAWarningWithItsCause) {
  const auto expect_warning = [&](const char* cause) {
    Network network(Over("efa"), kDirectGpu);
    Rig rig({.slot_bytes = kMinSlotBytes});
    ASSERT_STARTS(rig, network.opener());
    EXPECT_THAT(rig.warnings(0),
                ElementsAre(testing::AllOf(HasSubstr("through host memory"), HasSubstr(cause))));
    ExpectDelivery(rig, 4096);
  };
  model_->has_peer_access = false;
  expect_warning("without calling CUDA");
  model_->has_cuda = false;
  expect_warning("libcudart.so");
}

TEST_F(Modelled, TheProbeHasTheGpusContextAndFindsEfaUnaided) {
  FakeGpu gpu(kDirectGpu);
  EXPECT_EQ(FindTransport("fabric")->probe(gpu, {}).value_or(""), "libfabric's provider efa");
  EXPECT_EQ(model_->breaches[Rule::kCudaContext], 0);
}

}  // namespace
}  // namespace expertd::test
