#include "daemon/supervisor/engines/checkpoint_file.h"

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

/// Writes `bytes` outside the current message, then commits them by writing `index`.
bool Commit(int file, const std::string& bytes, uint32_t at, Index index) {
  if (pwrite(file, bytes.data(), bytes.size(), at) == std::ssize(bytes) &&
      pwrite(file, &index, sizeof index, 0) == sizeof index) {
    return true;
  }
  Log(LogLevel::kError, absl::ErrnoToStatus(errno, "cannot write a checkpoint file").message());
  return false;
}

}  // namespace

absl::StatusOr<CheckpointFile> CheckpointFile::Create() {
  Fd file(memfd_create("expertd-checkpoint", MFD_CLOEXEC));
  if (!file.valid()) return absl::ErrnoToStatus(errno, "cannot create a checkpoint file");
  return CheckpointFile(std::move(file));
}

bool CheckpointFile::Write(const google::protobuf::MessageLite& message) const {
  const std::string bytes = message.SerializeAsString();
  const Index old = ReadIndex(fd());
  Index index{sizeof index, static_cast<uint32_t>(bytes.size())};
  if (old.bytes != 0 && index.offset + index.bytes > old.offset)
    index.offset = old.offset + old.bytes;
  return Commit(fd(), bytes, index.offset, index);
}

bool CheckpointFile::Append(const google::protobuf::MessageLite& more) const {
  const Index old = ReadIndex(fd());
  if (old.bytes == 0) return Write(more);
  const std::string bytes = more.SerializeAsString();
  return Commit(fd(), bytes, old.offset + old.bytes,
                {old.offset, static_cast<uint32_t>(old.bytes + bytes.size())});
}

uint64_t CheckpointFile::bytes() const { return ReadIndex(fd()).bytes; }

absl::Status CheckpointFile::Read(google::protobuf::MessageLite& message) const {
  const Index index = ReadIndex(fd());
  std::string bytes(index.bytes, '\0');
  if (bytes.empty() || pread(fd(), bytes.data(), bytes.size(), index.offset) != std::ssize(bytes) ||
      !message.ParseFromString(bytes)) {
    return absl::DataLossError("a checkpoint file cannot be read");
  }
  return absl::OkStatus();
}

}  // namespace expertd
