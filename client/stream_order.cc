#include "client/stream_order.h"

namespace expertd::client {

absl::StatusOr<std::shared_ptr<StreamOrder>> StreamOrder::Create(std::shared_ptr<Streams> streams) {
  EXPERTD_ASSIGN_OR_RETURN(Streams::Event event, streams->CreateEvent());
  EXPERTD_ASSIGN_OR_RETURN(Streams::Event mark, streams->CreateEvent());
  return std::make_shared<StreamOrder>(std::move(streams), std::move(event), std::move(mark));
}

absl::Status StreamOrder::Follow(Stream stream) {
  const absl::MutexLock lock(&mutex_);
  return MoveTo(stream);
}

absl::Status StreamOrder::Follow(Stream stream, absl::FunctionRef<absl::Status()> queue) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_RETURN_IF_ERROR(MoveTo(stream));
  EXPERTD_RETURN_IF_ERROR(queue());
  return marks_ ? Mark(stream) : absl::OkStatus();
}

absl::Status StreamOrder::Overtake(Stream stream, absl::FunctionRef<absl::Status()> queue) {
  const absl::MutexLock lock(&mutex_);
  const bool has_mark = marks_ && capture_of_mark_ == streams_->CaptureOf(stream);
  EXPERTD_RETURN_IF_ERROR(has_mark ? streams_->Await(stream, mark_) : MoveTo(stream));
  EXPERTD_RETURN_IF_ERROR(queue());
  EXPERTD_RETURN_IF_ERROR(Mark(stream));
  // Later calls must still follow the work that this one has overtaken.
  return MoveTo(stream);
}

absl::Status StreamOrder::Fork(Stream stream, Stream origin) {
  const absl::MutexLock lock(&mutex_);
  if (stream != origin) EXPERTD_RETURN_IF_ERROR(Wait(stream, origin));
  if (last_ == origin) last_ = stream;
  return MoveTo(stream);
}

absl::Status StreamOrder::MoveTo(Stream stream) {
  if (last_ == stream) return absl::OkStatus();
  // No dependency can cross the edge of a capture. A replay is ordered by its own stream.
  if (last_ && streams_->IsCaptured(*last_) == streams_->IsCaptured(stream)) {
    EXPERTD_RETURN_IF_ERROR(Wait(stream, *last_));
  }
  last_ = stream;
  return absl::OkStatus();
}

absl::Status StreamOrder::Wait(Stream stream, Stream other) {
  EXPERTD_RETURN_IF_ERROR(streams_->Record(event_, other));
  return streams_->Await(stream, event_);
}

absl::Status StreamOrder::Mark(Stream stream) {
  marks_ = true;
  capture_of_mark_ = streams_->CaptureOf(stream);
  return streams_->Record(mark_, stream);
}

}  // namespace expertd::client
