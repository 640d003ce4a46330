#include "daemon/engine/job.h"

#include "absl/strings/str_format.h"
#include "kernels/host/commands.h"
#include "kernels/host/overlaps.h"
#include "proto/convert.h"

namespace expertd {
namespace {

/// Leaves room for the rest of a message under gRPC's default limit of 4 MiB.
constexpr uint64_t kMaxPayloadBytes = 3 << 20;
constexpr int kMaxPieces = 256;

/// The writes or the reads of one request.
class Payload {
 public:
  Payload(const RegionTable& table, const char* field) : table_(table), field_(field) {}

  /// Returns the address of the next piece.
  absl::StatusOr<std::byte*> Add(const v1::BufferRef& buffer, uint64_t bytes) {
    auto address = table_.Locate(buffer.region(), buffer.offset(), bytes);
    if (!address.ok()) {
      return absl::Status(address.status().code(), absl::StrFormat("`%s[%d]`: %s", field_, pieces_,
                                                                   address.status().message()));
    }
    bytes_ += bytes;
    if (++pieces_ > kMaxPieces || bytes_ > kMaxPayloadBytes) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "`%s` may hold at most %d bytes, in %d pieces", field_, kMaxPayloadBytes, kMaxPieces));
    }
    return address;
  }

  uint64_t bytes() const { return bytes_; }

 private:
  const RegionTable& table_;
  const char* const field_;
  int pieces_ = 0;
  uint64_t bytes_ = 0;
};

absl::Status PreparePayloads(const RegionTable& table, v1::LaunchRequest& request, Job& job) {
  if (!request.wait() && !request.reads().empty()) {
    return absl::InvalidArgumentError("a Launch with `reads` needs `wait`");
  }
  Payload writes(table, "writes");
  for (v1::Write& write : *request.mutable_writes()) {
    EXPERTD_ASSIGN_OR_RETURN(std::byte* const to, writes.Add(write.buffer(), write.data().size()));
    job.writes.push_back({to, std::move(*write.mutable_data())});
  }
  job.write_bytes = writes.bytes();
  Payload reads(table, "reads");
  for (const v1::Read& read : request.reads()) {
    EXPERTD_ASSIGN_OR_RETURN(const std::byte* from, reads.Add(read.buffer(), read.bytes()));
    job.reads.emplace_back(from, read.bytes());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Job> PrepareJob(const Device& device, const RegionTable& table,
                               v1::LaunchRequest& request) {
  Job job;
  EXPERTD_ASSIGN_OR_RETURN(job.command, FromProto(request.command()));
  EXPERTD_RETURN_IF_ERROR(CheckCommand(device.view(), job.command));
  // The persistent kernel resolves buffers too, but can report an error only on the board. Checking
  // here fails the request itself.
  Command resolved = job.command;
  EXPERTD_RETURN_IF_ERROR(ResolveCommand(device.view(), table.regions(), resolved));
  EXPERTD_RETURN_IF_ERROR(SettleOverlaps(device.view(), resolved));
  job.command.in_place = resolved.in_place;
  job.ringing = RingingOf(device.view(), job.command, resolved);
  job.command = resolved;
  EXPERTD_ASSIGN_OR_RETURN(job.sms, device.ChooseSms(request.sms(), device.sms()));
  EXPERTD_RETURN_IF_ERROR(PreparePayloads(table, request, job));
  return job;
}

absl::Status RunJob(const Device& device, const Job& job, Stream stream, wire::Reply& reply) {
  Backend& backend = device.backend();
  for (const auto& [to, data] : job.writes) {
    EXPERTD_RETURN_IF_ERROR(backend.Copy(to, data.data(), data.size(), stream));
  }
  if (device.serve_options()) NoteRinging(device.page().board(), job.ringing);
  EXPERTD_RETURN_IF_ERROR(device.serve_options()
                              ? backend.Ring(device.view(), job.ringing, stream)
                              : backend.Run(device.view(), job.command, job.sms, stream));
  // Wait here: a copy to pageable memory would wait inside the driver, and stall the other lane.
  EXPERTD_RETURN_IF_ERROR(backend.Synchronize(stream));
  if (job.reads.empty()) return absl::OkStatus();

  for (const std::span<const std::byte> from : job.reads) {
    std::string& to = *reply.add_reads();
    to.resize(from.size());
    EXPERTD_RETURN_IF_ERROR(backend.Copy(to.data(), from.data(), from.size(), stream));
  }
  return backend.Synchronize(stream);
}

}  // namespace expertd
