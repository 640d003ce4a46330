// An NCCL plugin with which GIN's proxy backend runs between processes on one GPU, with no NIC.
#include <sys/socket.h>
#include <sys/un.h>

#include <bit>
#include <cstring>

#include "tests/gin/loopback/abi.h"
#include "tests/gin/loopback/nic.h"

namespace expertd::test::loopback {
namespace {

/// As with NCCL's InfiniBand backend.
constexpr int kQueueDepth = 256;

struct Address {
  socklen_t size = sizeof(sockaddr_un);
  sockaddr_un name{AF_UNIX};

  sockaddr* generic() { return reinterpret_cast<sockaddr*>(&name); }
};
static_assert(sizeof(Address) <= kAddressBytes);

struct Link {
  std::shared_ptr<Nic> nic;
  Nic::Connection* connection;
};

Link& LinkOf(void* link) { return *static_cast<Link*>(link); }
Place PlaceOf(void* region, uint64_t offset) { return {std::bit_cast<uint64_t>(region), offset}; }

Fd NewSocket() {
  Fd fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const timeval patience{.tv_sec = 20};
  setsockopt(fd.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  return fd;
}

ncclResult_t StartInstance(void** instance) {
  static int nothing = 0;
  *instance = &nothing;
  return ncclSuccess;
}

ncclResult_t DoNothing(void*) { return ncclSuccess; }

ncclResult_t CountDevices(int* devices) {
  *devices = 1;
  return ncclSuccess;
}

template <int kParts, int kDeviceKind>
ncclResult_t DescribeDevice(int, Properties<kParts>* properties) {
  *properties = {.name = "loopback",
                 .memory_kinds = kHostMemory | (kDeviceKind == kGinProxyDevice ? kGpuMemory : 0),
                 .megabits = 10'000,
                 .max_connections = 1 << 16,
                 .max_receives = kQueueDepth / kEntriesOfReceive,
                 .device_kind = kDeviceKind,
                 .part_count = 1,
                 .max_message_bytes = 1 << 30,
                 .max_collective_bytes = 1 << 30,
                 .max_grouped_requests = 1};
  return ncclSuccess;
}

ncclResult_t OpenListener(void*, int, void* out, void** listener) {
  Fd fd = NewSocket();
  Address address;
  // With no name, the kernel chooses one in the abstract namespace.
  if (bind(fd.get(), address.generic(), sizeof(sa_family_t)) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0 ||
      getsockname(fd.get(), address.generic(), &address.size) != 0) {
    return ncclSystemError;
  }
  std::memcpy(out, &address, sizeof address);
  *listener = new Fd(std::move(fd));
  return ncclSuccess;
}

ncclResult_t CloseListener(void* listener) {
  delete static_cast<Fd*>(listener);
  return ncclSuccess;
}

/// Each rank calls those below it, and says who it is.
ncclResult_t OpenLink(void*, void* addresses[], int ranks, int rank, void* listener, void** link) {
  std::vector<Fd> sockets(ranks);
  for (int peer = 0; peer < rank; ++peer) {
    Address address;
    std::memcpy(&address, addresses[peer], sizeof address);
    sockets[peer] = NewSocket();
    if (connect(sockets[peer].get(), address.generic(), address.size) != 0 ||
        send(sockets[peer].get(), &rank, sizeof rank, MSG_NOSIGNAL) < 0) {
      return ncclRemoteError;
    }
  }
  for (int callers = rank + 1; callers < ranks; ++callers) {
    Fd fd(accept4(static_cast<Fd*>(listener)->get(), nullptr, nullptr, SOCK_CLOEXEC));
    int peer = 0;
    if (recv(fd.get(), &peer, sizeof peer, 0) != sizeof peer) return ncclRemoteError;
    sockets.at(peer) = std::move(fd);
  }
  const std::shared_ptr<Nic> nic = Nic::Get();
  *link = new Link{nic, nic->Open(std::move(sockets))};
  return ncclSuccess;
}

ncclResult_t CloseLink(void* link) {
  LinkOf(link).nic->Close(LinkOf(link).connection);
  delete &LinkOf(link);
  return ncclSuccess;
}

ncclResult_t AddRegion(void* link, void* base, size_t bytes, int, uint64_t, void** region) {
  *region =
      std::bit_cast<void*>(LinkOf(link).nic->AddRegion(*LinkOf(link).connection, base, bytes));
  return ncclSuccess;
}

ncclResult_t RemoveRegion(void* link, void* region) {
  LinkOf(link).nic->RemoveRegion(*LinkOf(link).connection, std::bit_cast<uint64_t>(region));
  return ncclSuccess;
}

/// An increment comes with a `rise` of 1, so the operation does not matter.
ncclResult_t PutAndSignal(void* link, int context, uint64_t from, void* source, size_t bytes,
                          uint64_t to, void* target, uint32_t peer, uint64_t signal_at,
                          void* signals, uint64_t rise, uint32_t, bool, void** request) {
  *request = LinkOf(link).nic->Post(
      *LinkOf(link).connection, {static_cast<int>(peer), context, PlaceOf(source, from),
                                 PlaceOf(target, to), bytes, PlaceOf(signals, signal_at), rise});
  return *request == nullptr ? ncclRemoteError : ncclSuccess;
}

ncclResult_t PutAlone(void* link, int context, uint64_t from, void* source, size_t bytes,
                      uint64_t to, void* target, uint32_t peer, void** request) {
  return PutAndSignal(link, context, from, source, bytes, to, target, peer, 0, nullptr, 0, 0, true,
                      request);
}

ncclResult_t TestRequest(void*, void* opaque, int* done) {
  auto* request = static_cast<Nic::Request*>(opaque);
  *done = request->done ? 1 : 0;
  if (*done != 0) delete request;
  return ncclSuccess;
}

/// `kFunction`, on the context that the link itself stands for.
template <auto kFunction, class... Arguments>
ncclResult_t OnLink(void* link, Arguments... arguments) {
  return kFunction(link, Nic::NumberOf(*LinkOf(link).connection), arguments...);
}

ncclResult_t PutAndStrongSignal(void* link, int context, uint64_t from, void* source, size_t bytes,
                                uint64_t to, void* target, uint32_t peer, uint64_t signal_at,
                                void* signals, uint64_t rise, uint32_t operation, void** request) {
  return PutAndSignal(link, context, from, source, bytes, to, target, peer, signal_at, signals,
                      rise, operation, true, request);
}

}  // namespace

extern "C" {

NetV11 ncclNetPlugin_v11 = {.name = "loopback",
                            .start = StartInstance,
                            .count = CountDevices,
                            .describe = DescribeDevice<4, kPlainDevice>,
                            .finish = DoNothing};

GinV11 ncclGinPlugin_v11 = {.name = "loopback",
                            .start = StartInstance,
                            .count = CountDevices,
                            .describe = DescribeDevice<4, kGinProxyDevice>,
                            .listen = OpenListener,
                            .connect = OpenLink,
                            .add_region =
                                [](void* link, void* base, size_t bytes, int kind, uint64_t flags,
                                   void** region, void** region_for_kernels) {
                                  const ncclResult_t result =
                                      AddRegion(link, base, bytes, kind, flags, region);
                                  *region_for_kernels = *region;
                                  return result;
                                },
                            .remove_region = RemoveRegion,
                            .close_connection = CloseLink,
                            .close_listener = CloseListener,
                            .put = OnLink<PutAlone>,
                            .put_and_signal = OnLink<PutAndStrongSignal>,
                            .test = TestRequest,
                            .finish = DoNothing};

RmaV14 ncclRmaPlugin_v14 = {.name = "loopback",
                            .start = StartInstance,
                            .count = CountDevices,
                            .describe = DescribeDevice<8, kGinProxyDevice>,
                            .listen = OpenListener,
                            .connect = OpenLink,
                            .create_contexts =
                                [](void* link, void*, void** contexts) {
                                  *contexts = link;
                                  return ncclSuccess;
                                },
                            .add_region = AddRegion,
                            .remove_region = RemoveRegion,
                            .destroy_contexts = DoNothing,
                            .close_connection = CloseLink,
                            .close_listener = CloseListener,
                            .put = PutAlone,
                            .put_and_signal = PutAndSignal,
                            .test = TestRequest,
                            .finish = DoNothing};
}

}  // namespace expertd::test::loopback
