#include "daemon/supervisor/engines/checkpoint.h"

#include <sys/mman.h>

#include <cerrno>
#include <map>
#include <string>

#include "daemon/common/log.h"

namespace expertd {
namespace {

/// Keeps a small file from being compacted at every other change.
constexpr uint64_t kSlackBytes = 4096;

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

Heap::Ranges BuffersOf(const wire::SavedMember& saved) {
  Heap::Ranges buffers;
  for (int i = 0; i + 1 < saved.buffers_size(); i += 2) {
    buffers[saved.buffers(i)] = saved.buffers(i + 1);
  }
  return buffers;
}

absl::StatusOr<wire::SavedMember> Checkpoint::Read() const {
  const absl::MutexLock lock(&mutex_);
  return Fold();
}

absl::Status Checkpoint::SetTerms(wire::SavedMember terms) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_ASSIGN_OR_RETURN(wire::SavedMember saved, Fold());
  terms.mutable_buffers()->Swap(saved.mutable_buffers());
  terms.mutable_regions()->Swap(saved.mutable_regions());
  return Rewrite(terms);
}

absl::Status Checkpoint::AddBuffer(uint64_t offset, uint64_t bytes) {
  wire::SavedMember change;
  change.add_buffers(offset);
  change.add_buffers(bytes);
  return Append(change);
}

absl::Status Checkpoint::AddRegion(uint32_t number, const v1::RegisterRequest& memory) {
  wire::SavedMember change;
  wire::Region& region = *change.add_regions();
  region.set_number(number);
  *region.mutable_memory() = memory;
  return Append(change);
}

absl::Status Checkpoint::RemoveRegion(uint32_t number) {
  wire::SavedMember change;
  change.add_regions()->set_number(number);
  return Append(change);
}

absl::StatusOr<wire::SavedMember> Checkpoint::Fold() const {
  wire::SavedMember saved;
  if (file_.bytes() != 0) EXPERTD_RETURN_IF_ERROR(file_.Read(saved));
  const Heap::Ranges buffers = BuffersOf(saved);
  std::map<uint32_t, wire::Region> regions;
  for (wire::Region& region : *saved.mutable_regions()) regions[region.number()].Swap(&region);

  saved.clear_buffers();
  saved.clear_regions();
  for (const auto& [offset, bytes] : buffers) {
    if (bytes == 0) continue;
    saved.add_buffers(offset);
    saved.add_buffers(bytes);
  }
  for (auto& [number, region] : regions) {
    if (region.has_memory()) saved.add_regions()->Swap(&region);
  }
  return saved;
}

absl::Status Checkpoint::Rewrite(const wire::SavedMember& saved) {
  if (!file_.Write(saved)) return absl::ResourceExhaustedError("cannot write a checkpoint file");
  folded_bytes_ = file_.bytes();
  return absl::OkStatus();
}

absl::Status Checkpoint::Append(const wire::SavedMember& change) {
  const absl::MutexLock lock(&mutex_);
  if (file_.bytes() > 2 * folded_bytes_ + kSlackBytes) {
    EXPERTD_ASSIGN_OR_RETURN(const wire::SavedMember saved, Fold());
    EXPERTD_RETURN_IF_ERROR(Rewrite(saved));
  }
  if (!file_.Append(change)) return absl::ResourceExhaustedError("cannot write a checkpoint file");
  return absl::OkStatus();
}

}  // namespace expertd
