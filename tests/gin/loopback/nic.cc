#include "tests/gin/loopback/nic.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>

namespace expertd::test::loopback {
namespace {

constexpr size_t kPieceBytes = 64 << 10;
constexpr size_t kPackets = 128;
constexpr size_t kMaxUnsent = 64;

void Require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "loopback plugin: %s\n", what);
  std::abort();
}

void Require(cudaError_t error) { Require(error == cudaSuccess, cudaGetErrorString(error)); }

}  // namespace

struct Nic::Packet {
  enum class Kind { kPiece, kLastPiece, kAcknowledgement } kind;
  Place to;
  uint64_t bytes;
  Place signal;
  /// What to add. The receiver puts the sum here, to copy it to the GPU.
  uint64_t value;
  std::byte data[kPieceBytes];

  size_t size() const { return offsetof(Packet, data) + bytes; }
};

struct Nic::Peer {
  Fd socket;
  std::atomic<bool> lost = false;
  std::mutex posted_mutex;
  /// By context.
  std::map<int, std::deque<std::unique_ptr<Request>>> posted;
  /// In the order in which they were sent, which is that of their acknowledgements.
  std::deque<std::unique_ptr<Request>> unacknowledged;
  std::deque<std::string> unsent;

  void Send() {
    while (!unsent.empty() && send(socket.get(), unsent.front().data(), unsent.front().size(),
                                   MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) {
      unsent.pop_front();
    }
  }
};

struct Nic::Connection {
  int number = 0;
  std::deque<Peer> peers;
  /// Region n is at n - 1, and is empty once it is removed.
  std::vector<std::span<std::byte>> regions;
  /// Only the NIC writes signals, so it need not read them back.
  std::map<std::pair<uint64_t, uint64_t>, uint64_t> signals;

  /// Null in a region that has been removed.
  std::byte* Find(Place place, uint64_t bytes) const {
    const std::span<std::byte> region = regions.at(place.region - 1);
    if (region.empty()) return nullptr;
    Require(place.offset <= region.size() && bytes <= region.size() - place.offset,
            "a write passes the end of its region");
    return region.data() + place.offset;
  }
};

std::shared_ptr<Nic> Nic::Get() {
  static std::mutex mutex;
  static std::weak_ptr<Nic> current;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Nic> nic = current.lock();
  if (nic == nullptr) current = nic = std::make_shared<Nic>();
  return nic;
}

Nic::Nic() : reports_loss_(std::getenv(kReportLossVariable) != nullptr) {
  const char* delays = std::getenv(kDelaysVariable);
  std::istringstream list(delays == nullptr ? "" : delays);
  for (std::string item; std::getline(list, item, ',');) delays_.emplace_back(std::stoi(item));
  Require(cudaGetDevice(&device_));
  Require(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  void* memory = nullptr;
  Require(cudaMallocHost(&memory, kPackets * sizeof(Packet)));
  packets_ = {static_cast<Packet*>(memory), kPackets};
  thread_ = std::thread(&Nic::Run, this);
}

Nic::~Nic() {
  stopping_ = true;
  thread_.join();
  cudaFreeHost(packets_.data());
  cudaStreamDestroy(stream_);
}

Nic::Connection* Nic::Open(std::vector<Fd> sockets) {
  const std::lock_guard lock(round_mutex_);
  Connection& connection = connections_.emplace_back();
  connection.number = static_cast<int>(connections_.size()) - 1;
  for (Fd& socket : sockets) connection.peers.emplace_back().socket = std::move(socket);
  return &connection;
}

void Nic::Close(Connection* connection) {
  const std::lock_guard lock(round_mutex_);
  connections_.remove_if([&](const Connection& other) { return &other == connection; });
}

int Nic::NumberOf(const Connection& connection) { return connection.number; }

uint64_t Nic::AddRegion(Connection& connection, void* base, size_t bytes) {
  const std::lock_guard lock(round_mutex_);
  connection.regions.emplace_back(static_cast<std::byte*>(base), bytes);
  return connection.regions.size();
}

void Nic::RemoveRegion(Connection& connection, uint64_t region) {
  const std::lock_guard lock(round_mutex_);
  connection.regions.at(region - 1) = {};
}

Nic::Request* Nic::Post(Connection& connection, const Write& write) {
  Peer& peer = connection.peers.at(write.peer);
  Require(peer.socket.valid(), "a rank writes to itself");
  if (reports_loss_ && peer.lost) return nullptr;
  auto request = std::make_unique<Request>();
  request->write = write;
  request->due = Clock::now();
  if (write.context < std::ssize(delays_)) request->due += delays_[write.context];
  const std::lock_guard lock(peer.posted_mutex);
  return peer.posted[write.context].emplace_back(std::move(request)).get();
}

void Nic::Run() {
  Require(cudaSetDevice(device_));
  for (; !stopping_; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
    const std::lock_guard lock(round_mutex_);
    const auto for_peers = [&](auto visit) {
      for (Connection& connection : connections_) {
        for (Peer& peer : connection.peers) {
          if (peer.socket.valid() && !peer.lost) visit(connection, peer);
        }
      }
    };
    for_peers([&](Connection& connection, Peer& peer) { Receive(connection, peer); });
    for_peers([&](Connection& connection, Peer& peer) { Read(connection, peer); });
    // Without MPS this can take a time slice, so it comes once for all of the round's copies.
    if (!replies_.empty()) Require(cudaStreamSynchronize(stream_));
    for (size_t i = 0; i < replies_.size(); ++i) {
      if (replies_[i] == nullptr) continue;
      replies_[i]->unsent.emplace_back(reinterpret_cast<char*>(&packets_[i]), packets_[i].size());
    }
    replies_.clear();
    for_peers([](Connection&, Peer& peer) { peer.Send(); });
  }
}

void Nic::Receive(Connection& connection, Peer& peer) {
  while (replies_.size() < kPackets) {
    Packet& packet = packets_[replies_.size()];
    const ssize_t size = recv(peer.socket.get(), &packet, sizeof packet, MSG_DONTWAIT);
    // A peer that closes with packets unread causes one error, and then its own last packets come.
    if (size == 0) peer.lost = true;
    if (size <= 0) return;
    if (packet.kind == Packet::Kind::kAcknowledgement) {
      Request* request = peer.unacknowledged.front().release();
      peer.unacknowledged.pop_front();
      request->done = true;
      continue;
    }
    if (packet.bytes != 0)
      Copy(connection.Find(packet.to, packet.bytes), packet.data, packet.bytes);
    const bool last = packet.kind == Packet::Kind::kLastPiece;
    if (last && packet.signal.region != 0) {
      packet.value = connection.signals[{packet.signal.region, packet.signal.offset}] +=
          packet.value;
      Copy(connection.Find(packet.signal, sizeof packet.value), &packet.value, sizeof packet.value);
    }
    packet.kind = Packet::Kind::kAcknowledgement;
    packet.bytes = 0;
    replies_.push_back(last ? &peer : nullptr);
  }
}

void Nic::Read(Connection& connection, Peer& peer) {
  if (peer.unsent.size() > kMaxUnsent) return;
  const std::lock_guard lock(peer.posted_mutex);
  for (auto& [context, queue] : peer.posted) {
    while (!queue.empty() && queue.front()->due <= Clock::now() && replies_.size() < kPackets) {
      Request& request = *queue.front();
      const Write& write = request.write;
      Packet& packet = packets_[replies_.size()];
      replies_.push_back(&peer);
      packet.to = {write.to.region, write.to.offset + request.sent};
      packet.bytes = std::min(kPieceBytes, write.bytes - request.sent);
      packet.signal = write.signal;
      packet.value = write.rise;
      if (packet.bytes != 0) {
        const Place from{write.from.region, write.from.offset + request.sent};
        Copy(packet.data, connection.Find(from, packet.bytes), packet.bytes);
      }
      request.sent += packet.bytes;
      packet.kind = request.sent == write.bytes ? Packet::Kind::kLastPiece : Packet::Kind::kPiece;
      if (packet.kind == Packet::Kind::kPiece) continue;
      peer.unacknowledged.push_back(std::move(queue.front()));
      queue.pop_front();
    }
  }
}

void Nic::Copy(void* to, const void* from, size_t bytes) {
  if (to == nullptr || from == nullptr) return;
  Require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
}

}  // namespace expertd::test::loopback
