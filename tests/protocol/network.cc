#include "tests/protocol/network.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace expertd::test {
namespace {

/// Counting must order nothing, or it would hide races from ThreadSanitizer.
constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

void RaiseTo(std::atomic<int>& count, int value) {
  for (int old = count.load(kRelaxed);
       old < value && !count.compare_exchange_weak(old, value, kRelaxed);) {
  }
}

void Require(bool condition, const char* rule) {
  if (!condition) throw std::logic_error(rule);
}

}  // namespace

Network::Network(std::vector<View> views, uint64_t seed)
    : views_(std::move(views)),
      signals_are_on_gpu_(seed % 2 != 0),
      random_(seed),
      cut_(views_.size()),
      chains_(views_.size()) {
  thread_ = std::jthread([this](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (!DeliverOne()) std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  });
}

void Network::Send(int source, const Put& put) {
  const WindowLayout& layout = views_[source].layout;
  Require(put.bytes != 0 && (put.to | put.from | put.bytes) % 16 == 0, "a put is aligned");
  const auto within = [&](uint64_t to, uint64_t from, uint64_t bytes) {
    return put.to >= to && put.to + put.bytes <= to + bytes && put.from - from == put.to - to;
  };
  const auto within_slot = [&](uint64_t step) {
    return within(layout.slot_offset(put.lane, step, source),
                  layout.staging_offset(put.lane, step, put.peer), layout.slot_bytes);
  };
  Require(within_slot(0) || within_slot(1) ||
              (layout.pipe_depth != 0 &&
               within(layout.pipe_offset(source, 0), layout.pipe_staging_offset(put.peer, 0),
                      layout.pipe_depth * (kPipeHeaderBytes + layout.pipe_bytes))),
          "a put moves what was staged for its peer to its source's slot or pipe");
  if (source == slow_ && (put.to - kControlBytes) % layout.slot_bytes != 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  ++counters_.puts;
  counters_.bytes += static_cast<int64_t>(put.bytes);
  Queue({source, put});
}

void Network::Send(int source, const Raise& raise) {
  Require(static_cast<int64_t>(raise.rise) > 0, "a signal rises");
  ++counters_.signals;
  Queue({source,
         {raise.lane, raise.peer, static_cast<uint64_t>(raise.index), raise.rise, 0},
         chains_[source].read.load(kRelaxed) + 1});
}

uint64_t Network::ReadSignal(int rank, int index) {
  const uint64_t value = LoadAcquire(views_[rank].control(rank).signals[index]);
  RaiseTo(chains_[rank].read, chains_[rank].arrived[index].load(kRelaxed));
  return value;
}

void Network::ForgetCrossings() {
  for (Chains& chains : chains_) {
    std::fill(chains.arrived.begin(), chains.arrived.end(), 0);
    chains.read = 0;
  }
  counters_.crossings = 0;
}

void Network::Queue(const Packet& packet) {
  Require(!views_[packet.source].is_local(packet.put.peer), "the network is for other nodes");
  const std::lock_guard lock(mutex_);
  if (!cut_[packet.put.peer]) pending_.push_back(packet);
}

bool Network::Delivered(int source) {
  const std::lock_guard lock(mutex_);
  return std::ranges::count(pending_, source, &Packet::source) == 0;
}

void Network::AwaitDelivery(int source) {
  while (!Delivered(source)) std::this_thread::yield();
}

void Network::Cut(int rank) {
  const std::lock_guard lock(mutex_);
  cut_[rank] = true;
  pending_.remove_if([&](const Packet& packet) { return packet.put.peer == rank; });
}

bool Network::MustWait(std::list<Packet>::iterator signal) {
  return std::any_of(pending_.begin(), signal, [&](const Packet& earlier) {
    return earlier.source == signal->source && earlier.put.lane == signal->put.lane &&
           earlier.put.peer == signal->put.peer &&
           (earlier.put.bytes != 0 || earlier.put.to == signal->put.to);
  });
}

bool Network::DeliverOne() {
  std::unique_lock lock(mutex_);
  if (pending_.empty()) return false;
  if (random_() % 64 == 0) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(300));
    return true;
  }
  // Mostly one of the newest, so that some old packets are overtaken for long.
  const size_t choices =
      random_() % 8 == 0 ? pending_.size() : std::min<size_t>(pending_.size(), 16);
  auto packet = std::prev(pending_.end(), static_cast<int64_t>(1 + random_() % choices));
  while (packet->put.bytes == 0 && MustWait(packet)) --packet;

  Put& put = packet->put;
  const View& from = views_[packet->source];
  const View& to = views_[put.peer];
  if (put.bytes == 0) {
    chains_[to.rank].arrived[put.to].store(packet->crossings, kRelaxed);
    RaiseTo(counters_.crossings, packet->crossings);
    AddRelease(to.control(to.rank).signals[put.to], put.from);
  } else {
    // From the end, and not always all of it.
    const uint64_t rest = random_() % 4 == 0 ? put.bytes / 2 : 0;
    std::memcpy(to.window(to.rank) + put.to + rest, from.window(from.rank) + put.from + rest,
                put.bytes - rest);
    put.bytes = rest;
  }
  if (put.bytes == 0) pending_.erase(packet);
  return true;
}

}  // namespace expertd::test
