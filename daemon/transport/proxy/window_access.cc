#include "daemon/transport/proxy/window_access.h"

#include "kernels/net/ring_port.h"

namespace expertd::proxy {

void WindowAccess::CopyOut(uint64_t to_mail, uint64_t from_window, uint64_t bytes) {
  const std::byte* from = view_.window(view_.rank) + from_window;
  status_.Update(backend_.Copy(mail_ + to_mail, from, bytes, stream_.get()));
  copying_ = true;
}

void WindowAccess::CopyIn(uint64_t to_window, uint64_t from_mail, uint64_t bytes) {
  std::byte* to = view_.window(view_.rank) + to_window;
  status_.Update(backend_.Copy(to, mail_ + from_mail, bytes, stream_.get()));
  copying_ = true;
}

const absl::Status& WindowAccess::Settle() {
  if (std::exchange(copying_, false)) status_.Update(backend_.Synchronize(stream_.get()));
  const bool awaited = std::exchange(revealing_, false) || !signals_.empty();
  if (awaited && std::exchange(unflushed_, false)) status_.Update(backend_.FlushNicWrites());
  for (const auto& [index, value] : signals_) {
    uint64_t& signal = ProxySignal(board_, index);
    if (status_.ok() && value > LoadRelaxed(signal)) StoreRelease(signal, value);
  }
  signals_.clear();
  return status_;
}

}  // namespace expertd::proxy
