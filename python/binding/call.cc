#include "python/binding/call.h"

namespace expertd::binding {

Call::Call(Member& member, Arg lane, Arg sms, Arg stream)
    : member(member),
      device(member.device),
      stream(stream),
      launch{.stream = device.StreamOf(stream),
             .lane = member.PickLane(lane),
             .sms = ReadCount("sms", sms)},
      turn_(member, launch.lane),
      refuses_gradients_(!member.options.detach && RecordsGradients()) {}

Tensor Call::WithoutGradients(const Tensor& tensor) const {
  if (refuses_gradients_ && !tensor.absent() && IsTrue(Get<"requires_grad">(tensor.object).get())) {
    throw Failure{EXPERTD_INVALID_ARGUMENT,
                  "`" + std::string(tensor.name) +
                      "` requires gradients, which this call would drop; use "
                      "expertd.training.Exchange, or else torch.no_grad() or detach()"};
  }
  return tensor;
}

void Call::AddMissing(Allocation& allocation, Output& missing) const {
  if (member.info.policy != EXPERTD_POLICY_MASK) return;
  allocation.Add(missing, Type::kInt32, {member.info.ranks});
}

void Call::RecordUse(const Object& tensor) const {
  if (stream != Py_None && device.is_gpu()) CallMethod<"record_stream">(tensor.get(), stream);
}

void Call::CheckOnCpu() const {
  if (!device.is_gpu()) Succeed(expertd_check_lane(member.group, launch.lane));
}

}  // namespace expertd::binding
