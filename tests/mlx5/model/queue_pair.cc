#include "tests/mlx5/model/queue_pair.h"

#include <infiniband/mlx5dv.h>

#include <algorithm>
#include <cstring>

namespace expertd::test::mlx5 {

std::pair<Bus*, std::byte*> QueuePair::Find(uint32_t key, uint64_t address, uint64_t bytes,
                                            unsigned access) const {
  const auto found = regions_.find(key);
  if (found == regions_.end()) return {};
  const Region& region = found->second;
  const uint64_t offset = address - region.address;
  if (offset > region.bytes || bytes > region.bytes - offset) return {};
  if ((region.access & access) != access) return {};
  return {region.bus.get(), region.start + offset};
}

void QueuePair::Send(const Header& header, std::span<const std::byte> payload) {
  if (neighbour_ != nullptr) return neighbour_->Handle(header, payload);
  if (behaviour_.path_mtu != 0 && payload.size() > behaviour_.path_mtu) return;
  Cable::Packet packet(sizeof header + payload.size());
  std::memcpy(packet.data(), &header, sizeof header);
  std::ranges::copy(payload, packet.begin() + sizeof header);
  cable_.Send(std::move(packet));
}

void QueuePair::SendPiece(Request& request) {
  constexpr uint64_t kPieceBytes = uint64_t{64} << 10;
  if (request.opcode == MLX5_OPCODE_NOP) return void(++sent_);
  const bool adds = request.opcode == MLX5_OPCODE_ATOMIC_FA;
  const auto [bus, source] = Find(request.local_key, request.local_address, request.bytes,
                                  adds ? IBV_ACCESS_LOCAL_WRITE : 0);
  if (bus == nullptr) return void(request.syndrome = MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
  if (adds) {
    ++sent_;
    return Send({Kind::kAdd, true, 0, request.remote_key, request.remote_address, request.addend});
  }
  piece_.resize(std::min(kPieceBytes, request.bytes - offset_));
  bus->Read(piece_.data(), source + offset_, piece_.size());
  const bool last = offset_ + piece_.size() == request.bytes;
  Send({Kind::kWrite, last, 0, request.remote_key, request.remote_address + offset_}, piece_);
  offset_ = last ? 0 : offset_ + piece_.size();
  sent_ += last ? 1 : 0;
}

bool QueuePair::Advance(uint64_t most) {
  const bool drained = cable_.Drain();
  bool moved = false;
  if (drained && sent_ == requests_.size()) rings_.Fetch(most, requests_);
  for (; most > 0 && !failed_ && sent_ < requests_.size() && cable_.Drain(); --most) {
    Request& request = requests_[sent_];
    if (behaviour_.syndrome != 0 && request.number == behaviour_.failing_request) {
      request.syndrome = behaviour_.syndrome;
    }
    if (request.syndrome != 0) break;
    SendPiece(request);
    moved = true;
  }
  while (Retire()) moved = true;
  return moved;
}

/// Ends the oldest request, if it can. After an error all are flushed, and each says so.
bool QueuePair::Retire() {
  if (requests_.empty()) return false;
  const Request& request = requests_.front();
  uint8_t syndrome = failed_ ? uint8_t{MLX5_CQE_SYNDROME_WR_FLUSH_ERR} : request.syndrome;
  if (syndrome == 0 && (sent_ == 0 || request.opcode != MLX5_OPCODE_NOP)) {
    if (!answers_.empty()) {
      const Header answer = answers_.front();
      answers_.pop_front();
      syndrome = answer.syndrome;
      if (syndrome == 0 && request.opcode == MLX5_OPCODE_ATOMIC_FA) {
        const auto [bus, sink] = Find(request.local_key, request.local_address, 8, 0);
        if (bus != nullptr) bus->Store(sink, answer.value);
      }
    } else if (cable_.cut()) {
      syndrome = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    } else {
      return false;
    }
  }
  if (syndrome != 0 || request.completes) rings_.Complete(request, syndrome);
  failed_ = syndrome != 0;
  requests_.pop_front();
  sent_ -= std::min<size_t>(sent_, 1);
  return true;
}

void QueuePair::Probe() {
  if (sent_ > answers_.size() && cable_.Drain()) Send({Kind::kProbe});
}

void QueuePair::Receive(std::span<const std::byte> packet) {
  Header header{};
  std::memcpy(&header, packet.data(), sizeof header);
  Handle(header, packet.subspan(sizeof header));
}

void QueuePair::Handle(const Header& header, std::span<const std::byte> payload) {
  if (header.kind == Kind::kAnswer) return answers_.push_back(header);
  if (header.kind == Kind::kProbe || refusing_) return;
  const Header answer = Perform(header, payload);
  refusing_ = answer.syndrome != 0;
  // An empty packet wakes a sender that waits for room in its socket.
  Send(header.last || refusing_ ? answer : Header{Kind::kProbe});
}

QueuePair::Header QueuePair::Perform(const Header& header,
                                     std::span<const std::byte> payload) const {
  const bool adds = header.kind == Kind::kAdd;
  Header answer{Kind::kAnswer};
  const auto [bus, target] = Find(header.key, header.address, adds ? 8 : payload.size(),
                                  adds ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_REMOTE_WRITE);
  if (bus == nullptr) {
    answer.syndrome = MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
  } else if (!adds) {
    bus->Write(target, payload.data(), payload.size());
  } else if (header.address % 8 != 0) {
    answer.syndrome = MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
  } else {
    // As with IBV_ATOMIC_HCA: in the host's byte order, and atomic only within this NIC.
    answer.value = bus->Load(target);
    bus->Store(target, answer.value + header.value);
  }
  return answer;
}

}  // namespace expertd::test::mlx5
