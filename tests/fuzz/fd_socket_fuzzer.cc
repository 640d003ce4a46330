// Requests to the fd socket, over real sockets. Descriptors go only to the holder of a token, once,
// every request gets a reply that a client can read, and the daemon keeps no stray descriptor.
#include <fuzzer/FuzzedDataProvider.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <filesystem>

#include "daemon/supervisor/rpc/fd_request.h"
#include "kernels/abi/limits.h"
#include "proto/fd_socket.h"
#include "proto/unix_socket.h"
#include "tests/fuzz/require.h"

namespace expertd {
namespace {

auto OpenDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

struct Reply {
  bool ok;
  size_t fds;
};

Reply Exchange(FdTokens& tokens, const std::string& request, size_t fds, bool admitted) {
  std::array<int, 2> ends;
  REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends.data()) == 0);
  const Fd client(ends[0]);
  Fd server(ends[1]);
  const Fd file(eventfd(0, 0));
  REQUIRE(SendWithFds(client.get(), request, std::vector<int>(fds, file.get())).ok());
  if (request.empty()) shutdown(client.get(), SHUT_WR);

  AnswerFdRequest(
      server.get(), admitted ? absl::OkStatus() : absl::PermissionDeniedError("no"),
      [&](std::string_view token, std::vector<Fd>& sent) { return tokens.Redeem(token, sent); });
  server = Fd();

  std::array<char, kMaxFdPacket + 1> reply;
  std::vector<Fd> received;
  const absl::StatusOr<size_t> bytes = ReceiveWithFds(client.get(), reply, received);
  REQUIRE(bytes.ok() && *bytes >= 1 && *bytes <= kMaxFdPacket);
  return {reply[0] == 0, received.size()};
}

void Converse(FuzzedDataProvider& input) {
  FdTokens tokens;
  const auto window = std::make_shared<const Fd>(eventfd(0, 0));
  const std::string offer = *tokens.Offer({window, window});
  const std::string deposit = *tokens.Expect();
  bool offered = true;
  bool expected = true;
  for (int left = 6; left > 0 && input.remaining_bytes() != 0; --left) {
    // Tokens are random, so a request is a part of one, or of none, and then any bytes.
    std::string request =
        std::array{std::string(), offer, deposit}[input.ConsumeIntegralInRange(0, 2)];
    if (input.ConsumeBool())
      request.resize(input.ConsumeIntegralInRange<size_t>(0, 2 * kMaxFdPacket));
    if (input.ConsumeBool()) request += input.ConsumeRandomLengthString(64);
    const size_t fds = input.PickValueInArray({0, 1, 2, 253});
    const bool admitted = input.ConsumeIntegralInRange(0, 3) != 3;

    const bool gets = admitted && offered && request == offer;
    const bool gives =
        admitted && expected && request == deposit && fds >= 1 && fds <= kMaxRegionPieces;
    const Reply reply = Exchange(tokens, request, fds, admitted);
    REQUIRE(reply.ok == (gets || gives));
    REQUIRE(reply.fds == (gets ? 2 : 0));
    offered &= !gets;
    expected &= !gives;
  }
  REQUIRE(tokens.Take(deposit).ok() == !expected);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  const auto before = OpenDescriptors();
  Converse(input);
  REQUIRE(OpenDescriptors() == before);
  return 0;
}

}  // namespace expertd
