// The fixture of the tests that run libexpertd against a real daemon.
#pragma once

#include <grpcpp/client_context.h>

#include <cstdlib>
#include <future>

#include "expertd/client.h"
#include "expertd/v1/admin.grpc.pb.h"
#include "proto/channel.h"
#include "tests/support/daemon.h"
#include "tests/support/status.h"

namespace expertd::test {

inline absl::Status ToStatus(expertd_code code) {
  return {static_cast<absl::StatusCode>(code), expertd_last_error()->message};
}

class ClientLibrary : public testing::Test {
 protected:
  void SetUp() override {
    unsetenv("EXPERTD_PLACEMENT");
    ASSERT_OK_AND_ASSIGN(daemon_, Daemon::Start());
    options_.socket = daemon_->socket().c_str();
  }

  /// Ranks 0 and 1 of one group.
  std::pair<Group, Group> JoinPair() {
    options_.ranks = 2;
    expertd_join_options second = options_;
    second.rank = 1;
    auto other = std::async(std::launch::async, Group::Join, second);
    Group first = Group::Join(options_).value();
    return {std::move(first), other.get().value()};
  }

  v1::RankStatus StatusOfRank(int rank) const {
    grpc::ClientContext context;
    v1::StatusRequest request;
    request.set_group(options_.group);
    v1::StatusResponse response;
    v1::AdminService::Stub stub(DaemonChannel(daemon_->socket()).Get().value());
    EXPECT_OK(FromGrpc(stub.Status(&context, request, &response)));
    return response.groups().empty() ? v1::RankStatus() : response.groups(0).ranks(rank);
  }

  std::unique_ptr<Daemon> daemon_;
  expertd_join_options options_{
      .group = "test", .ranks = 1, .slot_bytes = 1 << 16, .heap_bytes = 4096, .timeout_ms = 30'000};
};

}  // namespace expertd::test
