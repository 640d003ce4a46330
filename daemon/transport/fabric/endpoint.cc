// Setting an endpoint up. transfers.cc has what the proxy thread calls.
#include "daemon/transport/fabric/endpoint.h"

#include <rdma/fi_cm.h>
#include <sys/random.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "daemon/transport/common/endpoint_address.h"
#include "daemon/transport/fabric/later.h"
#include "daemon/transport/proxy/mail.h"

namespace expertd::fabric {
namespace {

constexpr size_t kReceives = 128;
/// Far above Post()'s limit for each peer, so a few stalled peers cannot use up the pool.
constexpr size_t kOperations = 4096;

/// Calls open(&object), and keeps the object.
template <class Object, class Open>
int Make(Owned<Object>& owner, Open open) {
  Object* object = nullptr;
  const int result = open(&object);
  if (result == 0) owner.reset(object);
  return result;
}

}  // namespace

Endpoint::Endpoint(Provider provider, const Shape& shape)
    : provider_(std::move(provider)),
      library_(*provider_.library),
      shape_(shape),
      peers_(shape.ranks),
      operations_(kOperations) {
  for (Operation& operation : operations_) {
    const bool receives = shape.tags_by_message && messages_.size() < kReceives;
    if (receives) operation = {.stage = Operation::kReceive, .peer = -1};
    (receives ? messages_ : unused_).push_back(&operation);
  }
}

Endpoint::~Endpoint() {
  // Registrations that are bound to the endpoint must close before it. Unbound ones close after it,
  // since its writes may still use them.
  if ((provider_.info->domain_attr->mr_mode & FI_MR_ENDPOINT) == 0) return;
  for (Region& region : regions_) region.registration.reset();
}

absl::StatusOr<std::unique_ptr<Endpoint>> Endpoint::Open(const Provider& provider,
                                                         const Shape& shape) {
  std::unique_ptr<Endpoint> endpoint(new Endpoint(provider, shape));
  EXPERTD_RETURN_IF_ERROR(endpoint->Enable());
  return endpoint;
}

absl::Status Endpoint::Enable() {
  fi_info* info = provider_.info.get();
  EXPERTD_RETURN_IF_ERROR(library_.Check(
      Make(fabric_, [&](auto made) { return library_.fabric(info->fabric_attr, made, nullptr); }),
      "open the fabric"));
  EXPERTD_RETURN_IF_ERROR(library_.Check(
      Make(domain_, [&](auto made) { return fi_domain(fabric_.get(), info, made, nullptr); }),
      "open the NIC"));
  if (provider_.is("cxi")) {
    // Otherwise CXI ignores descriptors, and looks up or pins the memory of each write.
    void* extensions = nullptr;
    EXPERTD_RETURN_IF_ERROR(
        library_.Check(fi_open_ops(&domain_->fid, kCxiExtensionsName, 0, &extensions, nullptr),
                       "find CXI's extensions"));
    EXPERTD_RETURN_IF_ERROR(library_.Check(
        static_cast<CxiExtensions*>(extensions)->use_descriptors(&domain_->fid, true),
        "have CXI use descriptors"));
  }
  fi_av_attr table{.type = FI_AV_UNSPEC, .count = shape_.peers};
  EXPERTD_RETURN_IF_ERROR(library_.Check(
      Make(addresses_, [&](auto made) { return fi_av_open(domain_.get(), &table, made, nullptr); }),
      "make an address table"));
  EXPERTD_RETURN_IF_ERROR(OpenCompletions());

  EXPERTD_RETURN_IF_ERROR(library_.Check(
      Make(endpoint_, [&](auto made) { return fi_endpoint(domain_.get(), info, made, nullptr); }),
      "open an endpoint"));
  ForbidCopies();
  EXPERTD_RETURN_IF_ERROR(
      library_.Check(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0), "bind the address table"));
  EXPERTD_RETURN_IF_ERROR(
      library_.Check(fi_ep_bind(endpoint_.get(), &completions_->fid, FI_TRANSMIT | FI_RECV),
                     "bind the completion queue"));
  EXPERTD_RETURN_IF_ERROR(library_.Check(fi_enable(endpoint_.get()), "enable the endpoint"));

  char address[256];
  size_t length = sizeof address;
  EXPERTD_RETURN_IF_ERROR(
      library_.Check(fi_getname(&endpoint_->fid, address, &length), "name the endpoint"));
  address_.assign(address, length);
  return absl::OkStatus();
}

absl::Status Endpoint::OpenCompletions() {
  // A peer's write consumes no receive, so only kInFlight bounds its completions. Each write in
  // flight, in either direction, can cause one. Socket providers grow their queues by themselves.
  constexpr size_t kLeast = 2 * kOperations;
  const size_t tags = shape_.peers * 2 * proxy::kInFlight;
  const bool bounded = provider_.uses_sockets() || shape_.tags_by_message;
  const size_t wanted = bounded ? kLeast : Max(kLeast, kOperations + tags);
  fi_cq_attr queue{.size = wanted, .format = FI_CQ_FORMAT_DATA, .wait_obj = FI_WAIT_FD};
  const auto open = [&](auto made) { return fi_cq_open(domain_.get(), &queue, made, nullptr); };
  if (!shape_.polled && Make(completions_, open) == 0 &&
      fi_control(&completions_->fid, FI_GETWAIT, &fd_) == 0) {
    return absl::OkStatus();
  }
  fd_ = -1;
  queue.wait_obj = FI_WAIT_NONE;
  // libfabric does not report the NIC's limit, so halve the size until the queue opens.
  int result = 0;
  while ((result = Make(completions_, open)) != 0 && queue.size > kLeast) queue.size /= 2;
  if (queue.size < wanted) {
    news_.push_back(absl::StrCat("a completion queue has ", queue.size, " entries, and ",
                                 shape_.peers, " peers could fill ", wanted,
                                 "; more --fabric-threads would share them"));
  }
  return library_.Check(result, "make a completion queue");
}

/// A provider that lacks one of these options never does what the option forbids.
void Endpoint::ForbidCopies() {
  const auto set = [&](int option, auto value) {
    return fi_setopt(&endpoint_->fid, FI_OPT_ENDPOINT, option, &value, sizeof value);
  };
  // With shared memory, two nodes on one host would bypass the NIC.
  set(kSharedMemoryPermitted, false);
  if (!provider_.reaches_gpus()) {
    gpu_refusal_ = absl::FailedPreconditionError(
        absl::StrCat("the provider cannot reach GPU memory",
                     provider_.uses_sockets()
                         ? ""
                         : "; libfabric must be built with CUDA, and must find libcudart.so"));
    return;
  }
  // Require peer-to-peer DMA, since a provider's CUDA copies would wait for running kernels.
  set(FI_OPT_FI_HMEM_P2P, int{FI_HMEM_P2P_REQUIRED});
  const int refused = set(kCudaCallsPermitted, false);
  // Unless CUDA calls are forbidden, EFA sets a pointer attribute that a window's memory refuses.
  // CXI makes no such call, and refuses the option wherever it lacks GDRCopy.
  if (provider_.is("efa") && refused != -FI_ENOPROTOOPT) {
    gpu_refusal_ = library_.Check(refused, "reach GPU memory without calling CUDA");
  }
}

absl::Status Endpoint::Register(proxy::Area area, const Memory& memory) {
  const auto [base, begin, end, gpu, dma_buf] = memory;
  const fi_domain_attr& domain = *provider_.info->domain_attr;
  const iovec range{base + begin, end - begin};
  const DmaBufRange exported{dma_buf, begin, end - begin, base};
  Grown<fi_mr_attr> grown;
  fi_mr_attr& attributes = grown.known;
  attributes.mr_iov = dma_buf >= 0 ? reinterpret_cast<const iovec*>(&exported) : &range;
  attributes.iov_count = 1;
  attributes.access = FI_WRITE | FI_REMOTE_WRITE;
  const uint64_t flags = dma_buf >= 0 ? kRegistersDmaBuf : 0;
  // Over sockets the key is all that keeps strangers, and earlier groups, out of the window.
  if (getrandom(&attributes.requested_key, Min(domain.mr_key_size, sizeof(uint64_t)), 0) < 0) {
    return absl::ErrnoToStatus(errno, "cannot make a random key");
  }
  if (gpu >= 0) {
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = gpu;
  }
  Owned<fid_mr> registration;
  EXPERTD_RETURN_IF_ERROR(library_.Check(
      Make(registration,
           [&](auto made) { return fi_mr_regattr(domain_.get(), &attributes, flags, made); }),
      "register memory"));
  if ((domain.mr_mode & FI_MR_ENDPOINT) != 0) {
    EXPERTD_RETURN_IF_ERROR(
        library_.Check(fi_mr_bind(registration.get(), &endpoint_->fid, 0), "bind memory"));
    EXPERTD_RETURN_IF_ERROR(library_.Check(fi_mr_enable(registration.get()), "enable memory"));
  }
  // Remote addresses are either virtual addresses or offsets from the first registered byte.
  const bool by_address = (domain.mr_mode & FI_MR_VIRT_ADDR) != 0;
  Region& region = regions_[area];
  region.target = {by_address ? reinterpret_cast<uint64_t>(base) : -begin,
                   fi_mr_key(registration.get())};
  region.descriptor = fi_mr_desc(registration.get());
  region.base = base;
  region.registration = std::move(registration);
  return absl::OkStatus();
}

std::string Endpoint::endpoint_address() const {
  AddressWriter writer;
  for (const Region& region : regions_) writer.Put(region.target);
  return writer.Put(provider_.info->addr_format).PutText(address_).endpoint_address();
}

absl::Status Endpoint::Connect(int peer, std::string_view endpoint_address) {
  AddressReader reader(endpoint_address);
  for (Target& target : peers_[peer].targets) target = reader.Take<Target>();
  const auto format = reader.Take<uint32_t>();
  const std::string address(reader.TakeText());
  if (format != provider_.info->addr_format ||
      (format != FI_ADDR_STR && address.size() != address_.size()) || !reader.ok()) {
    return absl::FailedPreconditionError("its address is of another kind, such as IPv6 for IPv4");
  }
  const int inserted =
      fi_av_insert(addresses_.get(), address.c_str(), 1, &peers_[peer].address, 0, nullptr);
  return library_.Check(inserted == 0 ? -FI_EADDRNOTAVAIL : inserted, "take its address");
}

}  // namespace expertd::fabric
