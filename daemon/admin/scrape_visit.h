#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/time/time.h"

namespace expertd {

/// One connection to the metrics port, as a TcpPort::Visit: it reads one HTTP request and writes
/// the answer. prometheus-cpp's own server gives each connection a thread, so a few idle
/// connections would block every scrape.
class ScrapeVisit {
 public:
  /// Returns the metrics as they have been at some moment since `asked`, by SteadyNow().
  using Page = std::function<std::shared_ptr<const std::string>(absl::Time asked)>;

  explicit ScrapeVisit(Page page) : page_(std::move(page)) {}

  int16_t operator()(int socket);

 private:
  int16_t Read(int socket);
  void Compose();
  int16_t Write(int socket);

  Page page_;
  std::string request_;
  /// Set once the request is complete.
  absl::Time asked_ = absl::InfiniteFuture();
  std::string head_;
  std::shared_ptr<const std::string> body_;
  size_t sent_ = 0;
};

}  // namespace expertd
