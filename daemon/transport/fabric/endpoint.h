#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include "daemon/transport/fabric/provider.h"
#include "daemon/transport/proxy/nic.h"

namespace expertd::fabric {

/// A libfabric endpoint, in a domain of its own so that threads share no lock. A write's tag is its
/// remote completion data. If the provider's writes cannot carry any, an empty message with the tag
/// follows once the write is delivered.
class Endpoint final : public proxy::Channel {
 public:
  struct Shape {
    int ranks;
    /// How many of the ranks this endpoint serves.
    size_t peers;
    bool tags_by_message;
    /// Whether the proxy thread only polls, so that the completion queue needs no wait object.
    bool polled;
  };
  /// The bytes from `begin` to `end` behind `base`.
  struct Memory {
    std::byte* base;
    uint64_t begin;
    uint64_t end;
    /// -1 for host memory.
    int gpu = -1;
    /// A dma-buf descriptor that starts at `base`, or -1.
    int dma_buf = -1;
  };

  static absl::StatusOr<std::unique_ptr<Endpoint>> Open(const Provider& provider,
                                                        const Shape& shape);
  ~Endpoint() override;

  /// Why the endpoint cannot use GPU memory, or OK if it can.
  const absl::Status& gpu_refusal() const { return gpu_refusal_; }
  absl::Status Register(proxy::Area area, const Memory& memory);
  std::string endpoint_address() const;
  absl::Status Connect(int peer, std::string_view endpoint_address);

  size_t Post(int peer, std::span<const proxy::Write> writes) override;
  void Poll(proxy::Events& events) override;
  bool sending(int peer) const override { return peers_[peer].in_flight != 0; }
  std::vector<std::string> TakeNews() override { return std::exchange(news_, {}); }
  bool PrepareToSleep() override;
  int fd() const override { return fd_; }

 private:
  /// How a peer names a registered area: an offset is added to `base`.
  struct Target {
    uint64_t base;
    uint64_t key;
  };
  struct Region {
    Owned<fid_mr> registration;
    void* descriptor = nullptr;
    std::byte* base = nullptr;
    Target target{};
  };
  struct Peer {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    Target targets[proxy::kAreas] = {};
    int in_flight = 0;
  };
  struct Operation {
    enum Stage { kLast, kBeforeMessage, kReceive };

    /// Scratch space for the provider. It comes first, as its address identifies the operation.
    fi_context2 context;
    Stage stage;
    int peer;
    uint32_t tag;
  };

  Endpoint(Provider provider, const Shape& shape);
  absl::Status Enable();
  absl::Status OpenCompletions();
  void ForbidCopies();
  void OnCompletion(const fi_cq_data_entry& entry, proxy::Events& events);
  void OnError();
  void Fail(Operation* operation, const std::string& cause);
  void Release(Operation* operation);
  void PostMessages();

  const Provider provider_;
  const Library& library_;
  const Shape shape_;
  absl::Status gpu_refusal_;
  std::vector<Peer> peers_;
  std::vector<Operation> operations_;
  std::vector<Operation*> unused_;
  /// Messages to send or receive, which the provider has yet to take.
  std::vector<Operation*> messages_;
  std::vector<proxy::Events::Failure> failures_;
  std::vector<std::string> news_;
  /// The code of the last error that named no operation, so that repeats are reported once.
  int stray_error_ = 0;
  std::string address_;
  int fd_ = -1;

  // Closed from the last to the first.
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_av> addresses_;
  Owned<fid_cq> completions_;
  Region regions_[proxy::kAreas];
  Owned<fid_ep> endpoint_;
};

}  // namespace expertd::fabric
