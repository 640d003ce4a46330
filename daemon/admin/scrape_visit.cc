#include "daemon/admin/scrape_visit.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/clock.h"

namespace expertd {
namespace {

constexpr size_t kMaxRequestBytes = 16 << 10;

}  // namespace

int16_t ScrapeVisit::operator()(int socket) {
  if (asked_ == absl::InfiniteFuture()) return Read(socket);
  if (body_ == nullptr) Compose();
  return Write(socket);
}

int16_t ScrapeVisit::Read(int socket) {
  std::array<char, kMaxRequestBytes> bytes;
  const ssize_t received = recv(socket, bytes.data(), bytes.size(), 0);
  if (received < 0 && errno == EAGAIN) return POLLIN;
  if (received <= 0) return 0;
  request_.append(bytes.data(), received);
  if (!absl::StrContains(request_, "\n\r\n") && !absl::StrContains(request_, "\n\n")) {
    return request_.size() < kMaxRequestBytes ? POLLIN : 0;
  }
  // Answer in the next poll round, so that all requests of this round share one page.
  asked_ = SteadyNow();
  return POLLOUT;
}

void ScrapeVisit::Compose() {
  const std::pair<absl::string_view, absl::string_view> words =
      absl::StrSplit(request_, absl::ByAnyChar(" ?\r\n"));
  const auto& [method, path] = words;
  const char* status = "200 OK";
  if (method != "GET" && method != "HEAD") {
    status = "405 Method Not Allowed\r\nAllow: GET, HEAD";
  } else if (path != "/metrics" && path != "/metrics/") {
    status = "404 Not Found";
  } else {
    body_ = page_(asked_);
  }
  if (body_ == nullptr) body_ = std::make_shared<std::string>("Use GET /metrics.\n");
  head_ = absl::StrCat("HTTP/1.1 ", status,
                       "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                       "Connection: close\r\nContent-Length: ",
                       body_->size(), "\r\n\r\n");
  if (method == "HEAD") body_ = std::make_shared<std::string>();
}

int16_t ScrapeVisit::Write(int socket) {
  while (sent_ < head_.size() + body_->size()) {
    const absl::string_view rest = sent_ < head_.size()
                                       ? absl::string_view(head_).substr(sent_)
                                       : absl::string_view(*body_).substr(sent_ - head_.size());
    const ssize_t sent = send(socket, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN ? POLLOUT : 0;
    sent_ += sent;
  }
  return 0;
}

}  // namespace expertd
