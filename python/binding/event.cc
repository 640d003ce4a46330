#include "python/binding/event.h"

#include <map>
#include <vector>

#include "python/binding/package.h"
#include "python/binding/stable_abi.h"

namespace expertd::binding {
namespace {

/// By device. The GIL guards it. It is never destroyed, since the interpreter ends before this
/// library's statics do.
auto& pools = *new std::map<int32_t, std::vector<Object>>;

Object TakeFromPool(int32_t device) {
  std::vector<Object>& pool = pools[device];
  if (pool.empty()) return Get<"Event">(Object::Own(PyImport_ImportModule("torch")))();
  Object event = std::move(pool.back());
  pool.pop_back();
  return event;
}

int32_t CurrentDevice() {
  static const StableFunction<int32_t(int32_t*)> get("aoti_torch_get_current_device_index");
  int32_t device = 0;
  if (get(&device) != 0) throw Failure{EXPERTD_INTERNAL, "PyTorch cannot tell the current GPU"};
  return device;
}

}  // namespace

Event::Event(int32_t device, Arg stream, void* raw)
    : event_(TakeFromPool(device)), device_(device), behind_(raw) {
  CallMethod<"record">(event_.get(), stream);
}

Event::~Event() {
  if (event_ && !lent_) pools[device_].push_back(std::move(event_));
}

Object Event::BoxOf(const char* name, Arg given) {
  if (!PyObject_TypeCheck(given, Package::Get().event.as_type())) Refuse(name, given, "an event");
  Object box = Get<"_point">(given);
  return box.get() == Py_None ? Object() : box;
}

Object Event::ToPython() && {
  Object event = Object::Own(PyType_GenericAlloc(Package::Get().event.as_type(), 0));
  Set<"_point">(event, Box(std::move(*this)));
  return event;
}

void Event::Block(int32_t device, Arg stream, void* raw) {
  if (device == device_ && raw == behind_ && !IsPerThread(raw)) return;
  CallMethod<"wait">(event_.get(), stream);
  if (device == device_) behind_ = raw;
}

Object RecordEvent(Arg stream) {
  if (stream == Py_None) {
    const int32_t device = CurrentDevice();
    return Box(Event(device, stream, CurrentStreamOn(device)));
  }
  void* const raw = ReadStream(stream);
  return Box(Event(ReadCount("stream", Get<"device_index">(stream).get()), stream, raw));
}

void AwaitEvent(Arg box) {
  const int32_t device = CurrentDevice();
  Unbox<Event>(box).Block(device, Py_None, CurrentStreamOn(device));
}

Object LendEvent(Arg box) { return Unbox<Event>(box).Lend(); }

}  // namespace expertd::binding
