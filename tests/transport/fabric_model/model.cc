#include "tests/transport/fabric_model/model.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

namespace expertd::test::fabric {
namespace {

// What later releases than the installed headers define. The product has its own copies, so that a
// wrong one shows.
constexpr uint32_t kRelease = FI_VERSION(2, 4);
constexpr uint64_t kDmaBufFlag = uint64_t{1} << 40;
constexpr int kCudaApiPermitted = 10;
struct DmaBuf {
  int fd;
  uint64_t offset;
  size_t length;
  std::byte* base;
};
/// The bytes of fi_mr_attr and of fi_cq_err_entry in release 1.17.
constexpr size_t kHmemDataOffset = 80;
constexpr size_t kSourceOffset = 80;

/// The writes that a proxy lets each peer have in flight.
constexpr size_t kWritesOfPeer = 128;

Model model;

bool Breaks(Rule rule, bool broken, const char* how) {
  if (!broken || (model.enforced >> rule & 1) == 0) return false;
  if (model.breaches[rule]++ == 0) std::fprintf(stderr, "libfabric's stand-in: %s\n", how);
  return true;
}

template <class Function>
Function* Real(const char* name) {
  static void* const library = dlopen(EXPERTD_REAL_LIBFABRIC, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) std::abort();
  return reinterpret_cast<Function*>(dlsym(library, name));
}
#define EXPERTD_REAL(name) Real<decltype(::name)>(#name)

fi_info* TcpInfo() {
  fi_info* hints = EXPERTD_REAL(fi_dupinfo)(nullptr);
  hints->caps = FI_RMA | FI_MSG;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->fabric_attr->prov_name = strdup("tcp");
  fi_info* found = nullptr;
  EXPERTD_REAL(fi_getinfo)(FI_VERSION(1, 17), "127.0.0.1", "0", FI_SOURCE, hints, &found);
  EXPERTD_REAL(fi_freeinfo)(hints);
  if (found == nullptr) std::abort();
  return found;
}

fi_info* Tcp() {
  static fi_info* const info = TcpInfo();
  return info;
}

/// What the caller holds is `Base`, and `real` is the object of `tcp` behind it.
template <class Self, class Base>
struct Wrapper : Base {
  Wrapper() : Base{} {
    static fi_ops operations = {
        .close =
            [](fid_t object) {
              const int result = fi_close(&Of(object).real->fid);
              if (result == 0) delete &Of(object);
              return result;
            },
        .bind = [](fid_t object, fid_t to, uint64_t flags) { return Of(object).Bind(to, flags); },
        .control = [](fid_t object, int what,
                      void* with) { return Of(object).Control(what, with); },
        .ops_open = [](fid_t object, const char* name, uint64_t, void** found,
                       void*) { return Of(object).Extend(name, found); }};
    this->fid.ops = &operations;
  }
  static Self& Of(Base* object) { return *static_cast<Self*>(object); }
  static Self& Of(fid_t object) { return Of(reinterpret_cast<Base*>(object)); }

  int Bind(fid_t, uint64_t) { return -FI_ENOSYS; }
  int Control(int what, void* with) { return fi_control(&real->fid, what, with); }
  int Extend(std::string_view, void**) { return -FI_ENOSYS; }

  Base* real = nullptr;
};

/// Hands a new wrapper to the caller, unless the real call has failed.
template <class Object, class Base>
int Deliver(int result, Object* object, Base** to) {
  if (result == 0) {
    *to = object;
  } else {
    delete object;
  }
  return result;
}

struct Domain : Wrapper<Domain, fid_domain> {
  int Extend(std::string_view name, void** found) {
    using Switch = int (*)(fid_t, bool);
    static Switch extensions[] = {nullptr, nullptr, [](fid_t domain, bool enable) {
                                    Of(domain).uses_descriptors = enable;
                                    return 0;
                                  }};
    if (efa || !name.starts_with("dom_ops_v")) return -FI_EINVAL;
    *found = extensions;
    return 0;
  }

  bool pins() const {
    const char* monitor = std::getenv("FI_MR_CACHE_MONITOR");
    return !efa && monitor != nullptr && std::string_view(monitor) == "disabled";
  }

  bool efa = false;
  bool gpu = false;
  int nic = 0;
  uint32_t interface = 0;
  bool uses_descriptors = false;
  size_t peers = 0;
};

struct Queue : Wrapper<Queue, fid_cq> {
  Domain* domain = nullptr;
  size_t size = 0;
};

struct Endpoint : Wrapper<Endpoint, fid_ep> {
  int Bind(fid_t to, uint64_t flags) {
    if (to->fclass == FI_CLASS_AV) return fi_ep_bind(real, to, flags);
    const Queue& queue = Queue::Of(to);
    if (Breaks(kRoomForCompletions, domain->efa && queue.size < domain->peers * kWritesOfPeer,
               "the peers' writes can overflow the completion queue")) {
      return -FI_EOVERRUN;
    }
    return fi_ep_bind(real, &queue.real->fid, flags);
  }
  int Control(int what, void* with) {
    enabled = enabled || what == FI_ENABLE;
    return Wrapper::Control(what, with);
  }

  Domain* domain = nullptr;
  bool enabled = false;
  bool calls_cuda = false;
};

/// Its key is its first address, so that a writer can turn EFA's addresses into offsets of `tcp`.
struct Region : Wrapper<Region, fid_mr> {
  int Bind(fid_t to, uint64_t) {
    endpoint = &Endpoint::Of(to);
    return 0;
  }
  int Control(int what, void*) {
    if (Breaks(kBasics, what != FI_ENABLE || endpoint == nullptr || !endpoint->enabled,
               "memory is enabled before it is bound to an endpoint that is")) {
      return -FI_EINVAL;
    }
    key = fi_mr_key(real);
    return 0;
  }

  bool Holds(const iovec& part) const {
    const size_t offset = static_cast<std::byte*>(part.iov_base) - start;
    return offset <= bytes && part.iov_len <= bytes - offset;
  }

  Domain* domain = nullptr;
  Endpoint* endpoint = nullptr;
  std::byte* start = nullptr;
  size_t bytes = 0;
  bool gpu = false;
};

int Register(fid_t object, const fi_mr_attr* asked, uint64_t flags, fid_mr** made) {
  Domain& domain = Domain::Of(object);
  const bool gpu = domain.gpu && asked->iface == FI_HMEM_CUDA;
  iovec range{};
  if ((flags & kDmaBufFlag) != 0) {
    const auto& buffer = *reinterpret_cast<const DmaBuf*>(asked->mr_iov);
    if (Breaks(kBasics, domain.interface < FI_VERSION(1, 20) || fcntl(buffer.fd, F_GETFD) < 0,
               "a dma-buf needs the interface 1.20 and an open descriptor")) {
      return -FI_EBADFLAGS;
    }
    range = {buffer.base + buffer.offset, buffer.length};
  } else if (Breaks(kDmaBuf, gpu && domain.efa, "a GPU's memory is registered by its address")) {
    return -FI_EFAULT;
  } else {
    range = *asked->mr_iov;
  }
  if (Breaks(kCudaContext, gpu && !model.has_context.load()(), "memory has no CUDA context")) {
    return -FI_EINVAL;
  }
  if (domain.gpu && domain.interface >= FI_VERSION(1, 19)) {
    void* hmem_data = nullptr;
    std::memcpy(&hmem_data, reinterpret_cast<const char*>(asked) + kHmemDataOffset, sizeof(void*));
    if (Breaks(kBasics, hmem_data != nullptr, "fi_mr_attr is too short")) return -FI_EINVAL;
  }

  auto* region = new Region;
  region->domain = &domain;
  region->start = static_cast<std::byte*>(range.iov_base);
  region->bytes = range.iov_len;
  region->gpu = gpu;
  region->mem_desc = region;
  const auto key = reinterpret_cast<uint64_t>(range.iov_base);
  region->key = domain.efa ? key : FI_KEY_NOTAVAIL;
  return Deliver(fi_mr_reg(domain.real, range.iov_base, range.iov_len, asked->access, 0, key, 0,
                           &region->real, nullptr),
                 region, made);
}

ssize_t Write(fid_ep* object, const fi_msg_rma* asked, uint64_t flags) {
  const Endpoint& endpoint = Endpoint::Of(object);
  const Domain& domain = *endpoint.domain;
  const auto* region = static_cast<const Region*>(asked->desc[0]);
  if (Breaks(kBasics,
             region == nullptr || region->domain != &domain || !region->Holds(*asked->msg_iov),
             "a write's descriptor is not that of its bytes on this NIC") ||
      Breaks(kBasics, !domain.efa && (flags & FI_REMOTE_CQ_DATA) != 0,
             "CXI's writes carry no completion data") ||
      Breaks(kNoCudaCalls, domain.efa && region->gpu && endpoint.calls_cuda,
             "VMM memory refuses CU_POINTER_ATTRIBUTE_SYNC_MEMOPS") ||
      Breaks(kNoPinning, !domain.uses_descriptors && domain.pins(), "a write pins its memory")) {
    return -FI_EINVAL;
  }
  fi_rma_iov to = *asked->rma_iov;
  if (domain.efa) to.addr -= to.key;
  fi_msg_rma message = *asked;
  message.desc = nullptr;
  message.rma_iov = &to;
  const ssize_t result = fi_writemsg(endpoint.real, &message, flags);
  if (result == 0) model.written_bytes[domain.nic] += to.len;
  return result;
}

int SetOption(fid_t object, int, int option, const void* value, size_t bytes) {
  Endpoint& endpoint = Endpoint::Of(object);
  if (option != kCudaApiPermitted) return endpoint.domain->efa ? 0 : -FI_ENOPROTOOPT;
  if (Breaks(kBasics, endpoint.enabled || bytes != sizeof(bool), "an option is late, or no bool")) {
    return -FI_EINVAL;
  }
  // CXI would need GDRCopy.
  if (!endpoint.domain->efa || !model.has_peer_access) return -FI_EOPNOTSUPP;
  endpoint.calls_cuda = *static_cast<const bool*>(value);
  return 0;
}

int OpenEndpoint(fid_domain* object, fi_info*, fid_ep** made, void*) {
  static fi_ops_ep options = {.setopt = SetOption};
  static fi_ops_cm names = {.getname = [](fid_t endpoint, void* name, size_t* bytes) {
    return fi_getname(&Endpoint::Of(endpoint).real->fid, name, bytes);
  }};
  static fi_ops_msg messages = {
      .recv = [](fid_ep* endpoint, void* to, size_t bytes, void*, fi_addr_t from,
                 void* context) -> ssize_t {
        const Endpoint& self = Endpoint::Of(endpoint);
        if (Breaks(kNoPinning, bytes != 0 && self.domain->pins(), "a receive pins its memory")) {
          return -FI_EINVAL;
        }
        return fi_recv(self.real, to, bytes, nullptr, from, context);
      },
      .send =
          [](fid_ep* endpoint, const void* from, size_t bytes, void*, fi_addr_t to, void* context) {
            return fi_send(Endpoint::Of(endpoint).real, from, bytes, nullptr, to, context);
          },
      .senddata =
          [](fid_ep* endpoint, const void* from, size_t bytes, void*, uint64_t data, fi_addr_t to,
             void* context) {
            return fi_senddata(Endpoint::Of(endpoint).real, from, bytes, nullptr, data, to,
                               context);
          }};
  static fi_ops_rma writes = {.writemsg = Write};
  auto* endpoint = new Endpoint;
  endpoint->ops = &options;
  endpoint->cm = &names;
  endpoint->msg = &messages;
  endpoint->rma = &writes;
  endpoint->domain = &Domain::Of(object);
  endpoint->calls_cuda = endpoint->domain->interface >= FI_VERSION(1, 18);
  return Deliver(fi_endpoint(endpoint->domain->real, Tcp(), &endpoint->real, nullptr), endpoint,
                 made);
}

ssize_t ReadError(fid_cq* object, fi_cq_err_entry* entry, uint64_t flags) {
  const Queue& queue = Queue::Of(object);
  if (queue.domain->interface >= FI_VERSION(1, 20)) {
    std::memset(reinterpret_cast<char*>(entry) + kSourceOffset, 0xff, sizeof(fi_addr_t));
  }
  return fi_cq_readerr(queue.real, entry, flags);
}

int OpenQueue(fid_domain* object, fi_cq_attr* asked, fid_cq** made, void*) {
  static fi_ops_cq operations = {
      .read = [](fid_cq* queue, void* entries,
                 size_t count) { return fi_cq_read(Queue::Of(queue).real, entries, count); },
      .readerr = ReadError};
  Domain& domain = Domain::Of(object);
  if (Breaks(kNoWaitObject, domain.gpu && asked->wait_obj != FI_WAIT_NONE,
             "a GPU's completion queue has a wait object")) {
    return -FI_ENOSYS;
  }
  auto* queue = new Queue;
  queue->ops = &operations;
  queue->domain = &domain;
  queue->size = asked->size;
  return Deliver(fi_cq_open(domain.real, asked, &queue->real, nullptr), queue, made);
}

int OpenTable(fid_domain* object, fi_av_attr* asked, fid_av** made, void*) {
  Domain::Of(object).peers = asked->count;
  return fi_av_open(Domain::Of(object).real, asked, made, nullptr);
}

struct Fabric : Wrapper<Fabric, fid_fabric> {};

int OpenDomain(fid_fabric* fabric, fi_info* info, fid_domain** made, void*) {
  static fi_ops_domain operations = {
      .av_open = OpenTable, .cq_open = OpenQueue, .endpoint = OpenEndpoint};
  static fi_ops_mr registrations = {.regattr = Register};
  auto* domain = new Domain;
  domain->ops = &operations;
  domain->mr = &registrations;
  domain->efa = std::string_view(info->fabric_attr->prov_name) == "efa";
  domain->gpu = (info->caps & FI_HMEM) != 0;
  domain->nic = info->domain_attr->name[3] - '0';
  domain->interface = fabric->api_version;
  return Deliver(fi_domain(Fabric::Of(fabric).real, Tcp(), &domain->real, nullptr), domain, made);
}

int TryWait(fid_fabric* fabric, fid_t* queues, int) {
  fid_t real = &Queue::Of(queues[0]).real->fid;
  return fi_trywait(Fabric::Of(fabric).real, &real, 1);
}

void Rename(char*& name, const std::string& to) {
  std::free(name);
  name = strdup(to.c_str());
}

}  // namespace

extern "C" {

Model* expertd_fabric_model() { return &model; }

uint32_t fi_version() { return kRelease; }
fi_info* fi_dupinfo(const fi_info* info) { return EXPERTD_REAL(fi_dupinfo)(info); }
void fi_freeinfo(fi_info* info) { EXPERTD_REAL(fi_freeinfo)(info); }
const char* fi_strerror(int error) { return EXPERTD_REAL(fi_strerror)(error); }

int fi_getinfo(uint32_t interface, const char*, const char*, uint64_t, const fi_info* hints,
               fi_info** found) {
  const std::string provider = hints->fabric_attr->prov_name;
  const bool gpu = (hints->caps & FI_HMEM) != 0;
  const int modes = FI_MR_ALLOCATED | FI_MR_PROV_KEY | (gpu ? FI_MR_HMEM : 0) |
                    (provider == "efa" ? FI_MR_LOCAL | FI_MR_VIRT_ADDR : FI_MR_ENDPOINT);
  *found = nullptr;
  if ((provider != "efa" && provider != "cxi") || (gpu && !model.has_cuda) ||
      (modes & ~hints->domain_attr->mr_mode) != 0 ||
      Breaks(kCudaContext, gpu && !model.has_context.load()(), "a provider starts on GPU 0")) {
    return -FI_ENODATA;
  }
  for (int nic = 0; nic < kNics; ++nic, found = &(*found)->next) {
    fi_info& info = *(*found = fi_dupinfo(Tcp()));
    info.caps |= gpu ? FI_HMEM : 0;
    info.domain_attr->mr_mode = modes;
    info.fabric_attr->api_version = interface;
    Rename(info.fabric_attr->prov_name, provider);
    Rename(info.fabric_attr->name, provider);
    Rename(info.domain_attr->name, provider + std::to_string(nic));
  }
  return 0;
}

int fi_fabric(fi_fabric_attr* asked, fid_fabric** made, void*) {
  static fi_ops_fabric operations = {.domain = OpenDomain, .trywait = TryWait};
  auto* fabric = new Fabric;
  fabric->ops = &operations;
  fabric->api_version = asked->api_version;
  return Deliver(EXPERTD_REAL(fi_fabric)(Tcp()->fabric_attr, &fabric->real, nullptr), fabric, made);
}

}  // extern "C"
}  // namespace expertd::test::fabric
