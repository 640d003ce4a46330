#include "daemon/supervisor/engines/ledger.h"

#include <sys/mman.h>

#include <cerrno>
#include <string>

#include "daemon/common/log.h"

namespace expertd {
namespace {

/// At the start of the file: where the message is.
struct Index {
  uint32_t offset;
  uint32_t bytes;
};

Index ReadIndex(int file) {
  Index index{};
  return pread(file, &index, sizeof index, 0) == sizeof index ? index : Index{};
}

}  // namespace

absl::StatusOr<Ledger> Ledger::Create() {
  Fd file(memfd_create("expertd-ledger", MFD_CLOEXEC));
  if (!file.valid()) return absl::ErrnoToStatus(errno, "cannot create a ledger");
  return Ledger(std::move(file));
}

void Ledger::Write(const google::protobuf::MessageLite& message) const {
  const std::string bytes = message.SerializeAsString();
  const Index old = ReadIndex(fd());
  Index index{sizeof index, static_cast<uint32_t>(bytes.size())};
  if (old.bytes != 0 && index.offset + index.bytes > old.offset)
    index.offset = old.offset + old.bytes;
  if (pwrite(fd(), bytes.data(), bytes.size(), index.offset) != std::ssize(bytes) ||
      pwrite(fd(), &index, sizeof index, 0) != sizeof index) {
    Log(LogLevel::kError, absl::ErrnoToStatus(errno, "cannot write a ledger").message());
  }
}

absl::Status Ledger::Read(google::protobuf::MessageLite& message) const {
  const Index index = ReadIndex(fd());
  std::string bytes(index.bytes, '\0');
  if (bytes.empty() || pread(fd(), bytes.data(), bytes.size(), index.offset) != std::ssize(bytes) ||
      !message.ParseFromString(bytes)) {
    return absl::DataLossError("a ledger cannot be read");
  }
  return absl::OkStatus();
}

}  // namespace expertd
