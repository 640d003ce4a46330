#include "daemon/supervisor/handover/rehearsal.h"

#include <set>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "daemon/admin/metrics.h"
#include "daemon/admin/trace_files.h"
#include "daemon/peer/peers.h"
#include "daemon/supervisor/callers/listener.h"
#include "daemon/transport/kinds.h"
#include "kernels/abi/limits.h"
#include "proto/unix_socket.h"

namespace expertd {
namespace {

constexpr char kMark[] = "expertd-successor";

/// A port that the running supervisor holds will be free for one flag of the successor. So port 0
/// stands in for it, and only the host is tested.
absl::Status StandIn(const char* flag, std::string& text, std::set<std::string>& held_ports) {
  if (text.empty()) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(Address address, ParseAddress(flag, text, 0));
  if (held_ports.erase(absl::StrCat(address.port)) != 0) address.port = 0;
  text = address.ToString();
  return absl::OkStatus();
}

}  // namespace

std::optional<Successor> Successor::Find(absl::string_view output) {
  for (const absl::string_view line : absl::StrSplit(output, '\n')) {
    const std::vector<absl::string_view> words = absl::StrSplit(line, ' ');
    Successor found;
    if (words.size() >= 4 && words[0] == kMark &&
        absl::SimpleAtoi(words[1], &found.protocol_version) &&
        absl::SimpleAtob(words[2], &found.has_peers) &&
        absl::Base64Unescape(words[3], &found.socket)) {
      return found;
    }
  }
  return std::nullopt;
}

std::string Successor::ToLine() const {
  return absl::StrCat("\n", kMark, " ", protocol_version, has_peers ? " 1 " : " 0 ",
                      absl::Base64Escape(socket), "\n");
}

absl::StatusOr<Successor> Rehearse(Settings settings, absl::string_view held_ports) {
  Successor successor{.protocol_version = kProtocolVersion,
                      .has_peers = !settings.peer_listen.empty()};
  EXPERTD_ASSIGN_OR_RETURN(successor.socket, SocketPath(settings.socket));
  EXPERTD_RETURN_IF_ERROR(Listener::CheckReplaceable(successor.socket));
  EXPERTD_RETURN_IF_ERROR(Listener::CheckReplaceable(FdSocketPath(successor.socket)));
  // A start only warns of bad transport options, but a reload could lose a working transport.
  EXPERTD_RETURN_IF_ERROR(CheckTransportOptions(settings.transport_options));
  if (!settings.trace_dir.empty()) {
    EXPERTD_RETURN_IF_ERROR(TraceFiles::MakeFolder(settings.trace_dir));
  }

  std::set<std::string> held = absl::StrSplit(held_ports, ',');
  EXPERTD_RETURN_IF_ERROR(StandIn("--peer-listen", settings.peer_listen, held));
  EXPERTD_RETURN_IF_ERROR(StandIn("--metrics", settings.metrics, held));
  // Stays bound while the metrics port is tried, to catch both flags naming one port.
  std::unique_ptr<Peers> peers;
  if (successor.has_peers) {
    EXPERTD_ASSIGN_OR_RETURN(peers, Peers::Start(settings));
  }
  if (!settings.metrics.empty()) {
    EXPERTD_RETURN_IF_ERROR(MetricsServer::Bind(settings.metrics).status());
  }
  return successor;
}

}  // namespace expertd
