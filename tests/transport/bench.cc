// Measures the proxy and a transport, with all ranks in this process.
// usage: transport_bench [drain|bandwidth|latency|idle|scale]... [fabric|verbs] [OPTION=VALUE]...
#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <ctime>

#include "absl/time/clock.h"
#include "daemon/transport/proxy/proxy.h"
#include "daemon/transport/raw_bandwidth.h"
#include "tests/transport/network.h"
#include "tests/transport/null_nic.h"

namespace expertd::test {
namespace {

double Seconds(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time{};
  clock_gettime(clock, &time);
  return absl::ToDoubleSeconds(absl::DurationFromTimespec(time));
}

absl::Status Finished(bool done) {
  return done ? absl::OkStatus() : absl::AbortedError("timed out");
}

/// Three puts and a signal for each of 16 peers in turn.
absl::Status Drain(const Way&) {
  constexpr int kPeers = 16;
  constexpr uint64_t kRounds = 300'000;
  Rig rig({.nodes = {1, kPeers}});
  EXPERTD_RETURN_IF_ERROR(rig.Start([](const TransportContext& context) {
    proxy::Nics nics;
    nics.push_back(std::make_unique<NullNic>());
    return proxy::Open(context, {}, std::move(nics));
  }));
  for (int peer = 1; peer <= kPeers; ++peer) rig.Close(peer);
  const auto proxy_seconds = [] {
    return Seconds(CLOCK_PROCESS_CPUTIME_ID) - Seconds(CLOCK_THREAD_CPUTIME_ID);
  };
  const double start = Seconds();
  const double used = proxy_seconds();
  for (uint64_t round = 1; round <= kRounds; ++round) {
    for (int peer = 1; peer <= kPeers; ++peer) {
      const int lane = static_cast<int>(round % kLanes);
      for (uint64_t at = 0; at < 3 * 8192; at += 8192) {
        rig.Put(0, {lane, peer, rig.inbox(0, lane) + at, rig.outbox(peer, lane) + at, 4096});
      }
      rig.Raise(0, peer, round, lane);
    }
  }
  EXPERTD_RETURN_IF_ERROR(Finished(rig.Quiet(0)));
  double commands = 0;
  for (const LinkCounters& link : rig.transport(0).counters()) commands += link.puts + link.signals;
  std::printf("drain: %.1f million commands a second (%.1f for each second of the proxy's CPU)\n",
              commands / (Seconds() - start) / 1e6, commands / (proxy_seconds() - used) / 1e6);
  return absl::OkStatus();
}

/// Two ranks stream 16 MiB to each other at a time, with a signal behind each 256 KiB.
absl::Status Bandwidth(const Way& way) {
  constexpr uint64_t kSlot = uint64_t{16} << 20;
  constexpr uint64_t kChunk = uint64_t{256} << 10;
  constexpr uint64_t kRounds = 40;
  Network network(way);
  Rig rig({.slot_bytes = kSlot});
  EXPERTD_RETURN_IF_ERROR(rig.Start(network.opener()));
  for (const int rank : {0, 1}) {
    std::ranges::fill(rig.words(rank, rig.outbox(1 - rank), kSlot), 1);
    std::ranges::fill(rig.words(rank, rig.inbox(1 - rank), kSlot), 0);
  }
  EXPERTD_ASSIGN_OR_RETURN(const double raw, MeasureRawBandwidth(way.kind, way.options[0], 1));
  const double start = Seconds();
  for (uint64_t sent = 0; sent < kRounds * kSlot; sent += kSlot) {
    for (uint64_t at = 0; at < kSlot; at += kChunk) {
      for (const int rank : {0, 1}) {
        rig.Put(rank, {0, 1 - rank, rig.inbox(rank) + at, rig.outbox(1 - rank) + at, kChunk});
        rig.Raise(rank, 1 - rank, sent + at + kChunk);
      }
    }
    EXPERTD_RETURN_IF_ERROR(
        Finished(rig.AwaitSignal(0, 1, sent + kSlot) && rig.AwaitSignal(1, 0, sent + kSlot)));
  }
  const double proxied = 2 * kRounds * kSlot / (Seconds() - start);
  std::printf("bandwidth: %.2f GB/s, %.0f%% of the raw %.2f GB/s (%s)\n", proxied / 1e9,
              100 * proxied / raw, raw / 1e9, rig.transport(0).description().c_str());
  return absl::OkStatus();
}

/// The median time from a put and its signal to the signal's arrival, each after `pause`.
absl::StatusOr<double> MedianMicroseconds(const Rig& rig, int count, absl::Duration pause) {
  std::vector<double> times;
  for (int index = 0; index < count; ++index) {
    absl::SleepFor(pause);
    const uint64_t value = rig.ReadSignal(1, 0) + 1;
    const double start = Seconds();
    rig.Put(0, {0, 1, rig.inbox(0), rig.outbox(1), 256});
    EXPERTD_RETURN_IF_ERROR(Finished(rig.Raise(0, 1, value) && rig.AwaitSignal(1, 0, value)));
    times.push_back((Seconds() - start) * 1e6);
  }
  std::ranges::sort(times);
  return times[count / 2];
}

absl::Status Latency(const Way& way) {
  Network network(way);
  Rig rig({});
  EXPERTD_RETURN_IF_ERROR(rig.Start(network.opener()));
  EXPERTD_ASSIGN_OR_RETURN(const double busy, MedianMicroseconds(rig, 2000, absl::ZeroDuration()));
  EXPERTD_ASSIGN_OR_RETURN(const double cold, MedianMicroseconds(rig, 30, absl::Milliseconds(30)));
  std::printf("latency: %.0f us for a put and its signal, %.0f us from sleep\n", busy, cold);
  return absl::OkStatus();
}

absl::Status Idle(const Way& way) {
  for (const bool gpu : {false, true}) {
    Network network({way.name, way.kind, way.options, false, gpu});
    Rig rig({});
    EXPERTD_RETURN_IF_ERROR(rig.Start(network.opener()));
    absl::SleepFor(absl::Seconds(1.5));
    const double used = Seconds(CLOCK_PROCESS_CPUTIME_ID);
    absl::SleepFor(absl::Seconds(2));
    std::printf("idle: %.2f%% of a core for each rank that %s\n",
                100 * (Seconds(CLOCK_PROCESS_CPUTIME_ID) - used) / 2 / rig.ranks(),
                gpu ? "polls for a GPU" : "a futex wakes");
  }
  return absl::OkStatus();
}

/// 64 ranks on 8 nodes, where each sends a put and a signal to each rank of another node.
absl::Status Scale(const Way& way) {
  constexpr uint64_t kSteps = 5;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  Network network(way);
  Rig rig({.nodes = std::vector(8, 8)});
  const double start = Seconds();
  EXPERTD_RETURN_IF_ERROR(rig.Start(network.opener()));
  const double connected = Seconds();
  for (uint64_t step = 1; step <= kSteps; ++step) {
    for (int pair = 0; pair < 2 * 64 * 64; ++pair) {
      const int rank = pair / 64 % 64;
      const int peer = pair % 64;
      if (rig.view(rank).is_local(peer)) continue;
      EXPERTD_RETURN_IF_ERROR(Finished(
          pair < 64 * 64 ? rig.Put(rank, {0, peer, rig.inbox(rank), rig.outbox(peer), 256}) &&
                               rig.Raise(rank, peer, step)
                         : rig.AwaitSignal(rank, peer, step)));
    }
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::printf("scale: 64 ranks connect in %.1f s, take %.0f ms a step, and %.1f MiB each\n",
              connected - start, (Seconds() - connected) / kSteps * 1e3,
              usage.ru_maxrss / 1024.0 / 64);
  return absl::OkStatus();
}

int Main(std::span<char*> arguments) {
  using Measurement = std::pair<std::string_view, absl::Status (*)(const Way&)>;
  constexpr Measurement kAll[] = {{"drain", Drain},
                                  {"bandwidth", Bandwidth},
                                  {"latency", Latency},
                                  {"idle", Idle},
                                  {"scale", Scale}};
  Way way{"", "fabric"};
  std::vector<Measurement> chosen;
  for (const std::string argument : arguments) {
    const auto* named = std::ranges::find(kAll, argument, &Measurement::first);
    if (const size_t equals = argument.find('='); equals != std::string::npos) {
      way.options[0][argument.substr(0, equals)] = argument.substr(equals + 1);
    } else if (argument == "fabric" || argument == "verbs") {
      way.kind = argument;
    } else if (named != std::end(kAll)) {
      chosen.push_back(*named);
    } else {
      std::fputs(
          "usage: transport_bench [drain|bandwidth|latency|idle|scale]... [fabric|verbs] "
          "[OPTION=VALUE]...\n",
          stderr);
      return 2;
    }
  }
  if (chosen.empty()) chosen.assign(std::begin(kAll), std::end(kAll));
  for (const auto& [name, measure] : chosen) {
    if (const absl::Status status = measure(way); !status.ok()) {
      std::fprintf(stderr, "%s: %s\n", name.data(), status.ToString().c_str());
      return 1;
    }
  }
  return 0;
}

}  // namespace
}  // namespace expertd::test

int main(int argc, char** argv) { return expertd::test::Main({argv + 1, argv + argc}); }
