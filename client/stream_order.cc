#include "client/stream_order.h"

namespace expertd::client {

absl::StatusOr<std::shared_ptr<StreamOrder>> StreamOrder::Create(std::shared_ptr<Streams> streams) {
  EXPERTD_ASSIGN_OR_RETURN(Streams::Event event, streams->CreateEvent());
  return std::make_shared<StreamOrder>(std::move(streams), std::move(event));
}

absl::Status StreamOrder::Follow(Stream stream) {
  const absl::MutexLock lock(&mutex_);
  return MoveTo(stream);
}

absl::Status StreamOrder::Follow(Stream stream, absl::FunctionRef<absl::Status()> queue) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(MoveTo(stream));
  return queue();
}

absl::Status StreamOrder::Fork(Stream stream, Stream origin) {
  const absl::MutexLock lock(&mutex_);
  if (stream != origin) EXPERTD_RETURN_IF_ERROR(streams_->Wait(stream, origin, event_));
  if (last_ == origin) last_ = stream;
  return MoveTo(stream);
}

absl::Status StreamOrder::MoveTo(Stream stream) {
  if (last_ == stream) return absl::OkStatus();
  // No dependency can cross the edge of a capture. A replay is ordered by its own stream.
  if (last_ && streams_->IsCaptured(*last_) == streams_->IsCaptured(stream)) {
    EXPERTD_RETURN_IF_ERROR(streams_->Wait(stream, *last_, event_));
  }
  last_ = stream;
  return absl::OkStatus();
}

}  // namespace expertd::client
