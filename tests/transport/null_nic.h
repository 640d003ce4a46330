#pragma once

#include "daemon/transport/proxy/mail.h"
#include "daemon/transport/proxy/nic.h"

namespace expertd::test {

/// Sends nothing, and acknowledges it all at once.
class NullNic final : public proxy::Nic, proxy::Channel {
 public:
  std::string name() const override { return "null"; }
  std::string device() const override { return ""; }
  bool is_rdma() const override { return false; }
  absl::StatusOr<std::string> RegisterWindow(Backend&, std::byte*, uint64_t, uint64_t) override {
    return "nothing";
  }
  absl::Status RegisterMail(std::span<std::byte>) override { return absl::OkStatus(); }
  std::string endpoint_address() const override { return ""; }
  absl::Status Connect(int, std::string_view) override { return absl::OkStatus(); }
  proxy::Channel& channel(int) override { return *this; }

 private:
  size_t Post(int peer, std::span<const proxy::Write> writes) override {
    using proxy::Tag;
    for (const proxy::Write& write : writes) {
      const Tag tag = Tag::Of(write.tag);
      if (tag.asks)
        tags_.push_back(Tag::For(Tag::kAcknowledgement, peer, tag.number + 1, false).word());
    }
    return writes.size();
  }
  void Poll(proxy::Events& events) override { events.tags.swap(tags_); }
  bool sending(int) const override { return false; }
  bool PrepareToSleep() override { return tags_.empty(); }
  int fd() const override { return -1; }

  std::vector<uint32_t> tags_;
};

}  // namespace expertd::test
