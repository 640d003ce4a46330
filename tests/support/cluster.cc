#include "tests/support/cluster.h"

#include <sys/mman.h>

#include <cerrno>
#include <random>

#include "absl/strings/str_cat.h"

namespace expertd::test {

absl::StatusOr<std::unique_ptr<Cluster>> Cluster::Start(int nodes, const ClusterOptions& options) {
  std::unique_ptr<Cluster> cluster(new Cluster(options));
  std::random_device random;
  const std::string secret = absl::StrCat(random(), "-", random(), "-", random(), "-", random());
  cluster->secret_ = Fd(memfd_create("secret", 0));
  if (write(cluster->secret_.get(), secret.data(), secret.size()) < 0) {
    return absl::ErrnoToStatus(errno, "cannot write a secret");
  }
  for (int index = 0; index < nodes; ++index) {
    const std::string host = options.host ? options.host(index) : "127.0.0.1";
    EXPERTD_ASSIGN_OR_RETURN(
        cluster->nodes_.emplace_back(),
        Daemon::Start(cluster->FlagsOf(index, host + ":0"),
                      options.prefix ? options.prefix(index) : std::vector<std::string>(),
                      options.piped_logs));
    EXPERTD_ASSIGN_OR_RETURN(cluster->addresses_.emplace_back(),
                             cluster->node(index).AwaitPeerAddress());
  }
  return cluster;
}

std::vector<std::string> Cluster::FlagsOf(int index, const std::string& listen) const {
  std::vector<std::string> flags = {
      "--peer-listen",      listen,
      "--peer-secret-file", absl::StrCat("/proc/self/fd/", secret_.get()),
      "--node-name",        absl::StrCat("node", index),
      "--rendezvous",       index == 0 ? "self" : addresses_[0]};
  flags.insert(flags.end(), options_.flags.begin(), options_.flags.end());
  return flags;
}

std::string Cluster::Log() const {
  std::string log;
  for (int index = 0; index < size(); ++index)
    absl::StrAppend(&log, "--- node", index, "\n", node(index).Log());
  return log;
}

absl::Status Cluster::Restart(int index) {
  return node(index).Restart(FlagsOf(index, addresses_[index]));
}

absl::Status Cluster::Stop() {
  absl::Status status;
  for (const std::unique_ptr<Daemon>& daemon : nodes_) status.Update(daemon->Stop());
  return status;
}

}  // namespace expertd::test
