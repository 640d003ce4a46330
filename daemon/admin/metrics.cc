#include "daemon/admin/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/summary.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "daemon/admin/activity.h"
#include "daemon/admin/scrape_visit.h"
#include "daemon/peer/address.h"

namespace expertd {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;
using prometheus::MetricType;

Labels With(Labels labels, const char* name, const absl::AlphaNum& value) {
  labels.push_back({name, std::string(value.Piece())});
  return labels;
}

std::string Word(const std::string& enumerator, absl::string_view prefix) {
  return absl::AsciiStrToLower(absl::StripPrefix(enumerator, prefix));
}

double Seconds(uint64_t ns) { return static_cast<double>(ns) / 1e9; }

/// The series of one scrape. Names go without "expertd_".
class Scrape {
 public:
  prometheus::ClientMetric& Add(MetricType type, const char* name, const char* help,
                                Labels labels) {
    const auto [entry, added] = families_.try_emplace(name);
    if (added) entry->second = {absl::StrCat("expertd_", name), help, type};
    prometheus::ClientMetric& metric = entry->second.metric.emplace_back();
    metric.label = std::move(labels);
    return metric;
  }
  void Counter(const char* name, const char* help, Labels labels, auto value) {
    Add(MetricType::Counter, name, help, std::move(labels)).counter.value =
        static_cast<double>(value);
  }
  void Gauge(const char* name, const char* help, Labels labels, auto value) {
    Add(MetricType::Gauge, name, help, std::move(labels)).gauge.value = static_cast<double>(value);
  }

  std::vector<prometheus::MetricFamily> Take() {
    std::vector<prometheus::MetricFamily> families;
    for (auto& [name, family] : families_) families.push_back(std::move(family));
    return families;
  }

 private:
  std::map<std::string_view, prometheus::MetricFamily> families_;
};

void AddGroup(const v1::GroupStatus& group, Scrape& scrape) {
  const Labels labels = {{"group", group.name()}};
  for (int state = v1::RANK_STATE_MISSING; state <= v1::RankState_MAX; ++state) {
    scrape.Gauge("group_ranks", "Ranks in each state",
                 With(labels, "state", Word(v1::RankState_Name(state), "RANK_STATE_")),
                 std::ranges::count(group.ranks(), state, &v1::RankStatus::state));
  }
  scrape.Gauge("group_broken", "1 while the group can run nothing", labels,
               !group.broken().empty());
  scrape.Gauge("group_unreachable_nodes", "Nodes that this daemon cannot reach", labels,
               std::ranges::count_if(group.nodes(),
                                     [](const auto& node) { return !node.unreachable().empty(); }));
  for (const v1::RankStatus& rank : group.ranks()) {
    const Labels of_rank = With(labels, "rank", rank.rank());
    scrape.Gauge("rank_masked", "1 while the others go on without the rank", of_rank,
                 !rank.masked().empty());
    scrape.Gauge("rank_slow", "1 while the rank holds others up", of_rank, rank.slow());
  }
  const v1::GroupEvents& events = group.events();
  scrape.Counter("masks_total", "Times that a rank was masked", labels, events.masks());
  scrape.Counter("resets_total", "Times that the ranks met again", labels, events.resets());
  scrape.Counter("engine_restarts_total", "Engines started in place of one that had ended", labels,
                 events.engine_restarts());
  scrape.Counter("replacements_total", "Workers admitted in place of another", labels,
                 events.replacements());
  scrape.Counter("timeouts_total", "Waits that lasted for the timeout", labels, events.timeouts());
  scrape.Counter("link_errors_total", "Links that a transport reported broken", labels,
                 events.link_errors());
}

void AddOperation(const v1::OperationActivity& operation, const Labels& of_rank, Scrape& scrape) {
  const Labels labels =
      With(of_rank, "operation", Word(v1::Operation_Name(operation.operation()), "OPERATION_"));
  const uint64_t ended = operation.successes() + operation.failures();
  scrape.Counter("operations_total", "Operations that have ended", labels, ended);
  scrape.Counter("operation_failures_total", "Operations that have failed", labels,
                 operation.failures());
  scrape.Counter("tokens_total", "The rank's own tokens in its operations", labels,
                 operation.tokens());
  auto& summary =
      scrape.Add(MetricType::Summary, "operation_seconds", "Kernel time of an operation", labels)
          .summary;
  summary.sample_count = ended;
  summary.sample_sum = Seconds(operation.busy_ns());
  if (operation.max_ns() == 0) return;
  summary.quantile = {{0.5, Seconds(operation.p50_ns())},
                      {0.99, Seconds(operation.p99_ns())},
                      {1, Seconds(operation.max_ns())}};
}

void AddRank(const v1::RankActivity& rank, const v1::GroupStatus& group, Scrape& scrape) {
  const Labels of_group = {{"group", rank.group()}};
  const Labels of_rank = With(of_group, "rank", rank.rank());
  for (const v1::OperationActivity& operation : rank.operations()) {
    AddOperation(operation, of_rank, scrape);
  }
  for (const v1::PeerActivity& peer : rank.peers()) {
    const Labels of_peer = With(of_rank, "peer", peer.rank());
    scrape.Counter("peer_wait_seconds_total", "Time for which the rank has waited for the peer",
                   of_peer, Seconds(peer.waited_ns()));
    if (peer.puts() == 0) continue;
    const Labels of_link = With(of_peer, "transport", group.transport());
    scrape.Counter("link_bytes_total", "Bytes put to a rank of another node", of_link,
                   peer.put_bytes());
    scrape.Counter("link_puts_total", "Puts to a rank of another node", of_link, peer.puts());
  }
  for (int i = 0; i < rank.expert_tokens_size(); ++i) {
    scrape.Counter("expert_tokens_total", "Rows delivered to the expert",
                   With(of_group, "expert", rank.first_expert() + i), rank.expert_tokens(i));
  }
}

/// Builds the metrics page. Only the TcpPort's thread uses it.
class Collector {
 public:
  explicit Collector(NodeView node) : node_(std::move(node)) {}

  /// A ScrapeVisit::Page.
  std::shared_ptr<const std::string> Page(absl::Time asked) {
    if (collected_ <= asked) {
      collected_ = SteadyNow();
      std::vector<prometheus::MetricFamily> families = Collect();
      DescribeScrapes(families);
      page_ = std::make_shared<std::string>(prometheus::TextSerializer().Serialize(families));
    }
    ++scrapes_;
    bytes_ += page_->size();
    latencies_.Observe(absl::ToDoubleMicroseconds(SteadyNow() - asked));
    return page_;
  }

 private:
  std::vector<prometheus::MetricFamily> Collect() const {
    const std::vector<v1::GroupStatus> groups = node_.groups();
    const v1::ActivityResponse activity = GatherActivity(node_.ranks());
    Scrape scrape;
    scrape.Gauge("build_info", "The daemon's release", {{"version", EXPERTD_VERSION}}, 1);
    scrape.Gauge("draining", "1 while the daemon refuses joins", {}, node_.draining());
    scrape.Gauge("reload_refused", "1 if the last reload has been refused", {},
                 node_.reload_refused());
    scrape.Counter("log_lines_dropped_total", "Lines of the supervisor's that its log did not take",
                   {}, DroppedLogLines());
    scrape.Gauge("groups", "Groups with a rank on this node", {}, groups.size());
    for (const v1::GroupStatus& group : groups) {
      AddGroup(group, scrape);
      for (const v1::RankActivity& rank : activity.ranks()) {
        if (rank.group() == group.name()) AddRank(rank, group, scrape);
      }
    }
    return scrape.Take();
  }

  /// Adds metrics on the scrapes themselves, named as in prometheus-cpp's own server.
  void DescribeScrapes(std::vector<prometheus::MetricFamily>& families) const {
    const auto count = [&](const char* name, const char* help, uint64_t value) {
      families.push_back({name, help, MetricType::Counter});
      families.back().metric.emplace_back().counter.value = static_cast<double>(value);
    };
    count("exposer_scrapes_total", "Scrapes that have been answered", scrapes_);
    count("exposer_transferred_bytes_total", "Bytes in those answers", bytes_);
    families.push_back({"exposer_request_latencies",
                        "Microseconds until an answer was ready",
                        MetricType::Summary,
                        {latencies_.Collect()}});
  }

  const NodeView node_;
  std::shared_ptr<const std::string> page_;
  absl::Time collected_ = absl::InfinitePast();
  uint64_t scrapes_ = 0;
  uint64_t bytes_ = 0;
  prometheus::Summary latencies_{
      prometheus::Summary::Quantiles{{0.5, 0.05}, {0.9, 0.01}, {0.99, 0.001}}};
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Bind(const std::string& address,
                                                                   int preferred_port) {
  EXPERTD_ASSIGN_OR_RETURN(Address local, ParseAddress("--metrics", address, 0));
  auto port = TcpPort::Bind(local.host, local.port, preferred_port);
  if (!port.ok()) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve --metrics at ", address, ": ", port.status().message()));
  }
  local.port = (*port)->port();
  return std::unique_ptr<MetricsServer>(new MetricsServer(*std::move(port), local.ToString()));
}

void MetricsServer::Serve(NodeView node) {
  // Bounds memory, since each slow reader may hold a different page.
  constexpr size_t kMaxScrapes = 64;
  const auto collector = std::make_shared<Collector>(std::move(node));
  port_->Serve(ScrapeVisit([collector](absl::Time asked) { return collector->Page(asked); }),
               kMaxScrapes);
}

}  // namespace expertd
