#include "tests/operations/block.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace expertd::test {
namespace {

constexpr uint64_t kGuardBytes = 256;

absl::Status Damaged(const char* what, std::string_view name) {
  return absl::DataLossError(absl::StrCat("the operation wrote ", what, " ", std::string(name)));
}

}  // namespace

void Block::Reserve(Part part, uint64_t alignment) {
  if (part.bytes == 0) return;
  part.offset = AlignUp(end_ + kGuardBytes, kGuardBytes) + (tight_ ? alignment : 0);
  end_ = part.offset + part.bytes;
  parts_.push_back(std::move(part));
}

absl::Status Block::Place(Memory memory) {
  image_.resize(end_ + kGuardBytes);
  EXPERTD_ASSIGN_OR_RETURN(memory_, rank_.Take(memory, image_.size()));
  for (const Part& part : parts_) part.set_field(memory_.get() + part.offset);
  return absl::OkStatus();
}

std::string Block::Describe(uint64_t offset) const {
  for (const Part& part : parts_) {
    if (offset >= part.offset + part.bytes) continue;
    const std::string name(part.name);
    if (offset < part.offset) return "the guard in front of " + name;
    return absl::StrCat("byte ", offset - part.offset, " of ", name);
  }
  return "the last guard";
}

void Block::Reset() {
  std::memset(image_.data(), kPoison, image_.size());
  for (const Part& part : parts_) {
    if (part.input) std::fill_n(&image_[part.offset], part.bytes, kUnread);
  }
}

uint8_t* Block::Staged(const void* address) {
  return address == nullptr ? nullptr : image_.data() + Offset(address);
}

absl::Status Block::Upload() {
  return rank_.Copy(memory_.get(), image_.data(), image_.size(), lane_);
}

absl::Status Block::Clobber(const void* address) {
  const auto part = std::ranges::find(parts_, Offset(address), &Part::offset);
  if (part == parts_.end()) return absl::OkStatus();
  std::fill_n(&image_[part->offset], part->bytes, kUnread);
  return rank_.device().Fill(memory_.get() + part->offset, kUnread, part->bytes,
                             rank_.stream(lane_));
}

absl::Status Block::Download() {
  found_.resize(image_.size());
  EXPERTD_RETURN_IF_ERROR(rank_.Copy(found_.data(), memory_.get(), found_.size(), lane_));
  uint64_t guard = 0;
  for (const Part& part : parts_) {
    const uint64_t end = part.offset + part.bytes;
    if (Changed(end, end + kGuardBytes)) return Damaged("behind", part.name);
    if (Changed(guard, part.offset)) return Damaged("in front of", part.name);
    if (part.input && Changed(part.offset, end)) return Damaged("to its input", part.name);
    guard = end;
  }
  return absl::OkStatus();
}

uint64_t Block::Offset(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory_.get());
}

bool Block::Changed(uint64_t begin, uint64_t end) const {
  return !std::equal(image_.data() + begin, image_.data() + end, found_.data() + begin);
}

}  // namespace expertd::test
