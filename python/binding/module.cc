// The module expertd._binding: its short functions, and the table of all of them.

#include <type_traits>

#include "python/binding/call.h"
#include "python/binding/event.h"
#include "python/binding/operations.h"
#include "python/binding/package.h"
#include "python/binding/sizes.h"
#include "python/binding/turn.h"

namespace expertd::binding {
namespace {

Object Join(Arg device, Arg socket, Arg name, Arg rank, Arg window, Arg placement, Arg policy,
            Arg sms, Arg timeout_ms, Arg regroup_ms, Arg rendezvous, Arg transport, Arg daemon,
            Arg order, Arg watch, Arg reword, Arg detach, Arg whole_weights, Arg hooks,
            Arg staging_bytes, Arg initial_ranks, Arg node_ranks, Arg standby, Arg owner) {
  expertd_join_options options = ReadWindow(window);
  options.socket = PyBytes_AsString(socket);
  if (options.socket == nullptr) throw Raised();
  options.group = ReadText("name", name);
  options.rank = ReadCount("rank", rank);
  options.placement = static_cast<expertd_placement>(
      ReadChoice<"auto", "inline", "daemon">("placement", placement));
  options.policy = static_cast<expertd_policy>(ReadChoice<"fail", "mask">("policy", policy));
  options.sms = ReadCount("sms", sms);
  options.timeout_ms = ReadInteger("timeout", timeout_ms, 0, INT64_MAX);
  options.regroup_ms = ReadInteger("regroup", regroup_ms, 0, INT64_MAX);
  options.rendezvous = ReadText("rendezvous", rendezvous);
  options.transport = ReadText("transport", transport);
  options.staging_bytes = ReadBytes("staging_bytes", staging_bytes);
  options.initial_ranks = ReadCount("initial_ranks", initial_ranks);
  options.node_ranks = ReadCount("node_ranks", node_ranks);
  options.standby = IsTrue(standby) ? 1 : 0;
  const auto member = std::make_shared<Member>(
      Device(device),
      Member::Options{Object::Own(PyWeakref_NewRef(owner, nullptr)), Object::Share(reword),
                      IsTrue(detach), IsTrue(whole_weights), IsTrue(hooks)});
  member->Join(options, Object::Share(daemon),
               order == Py_None ? nullptr : Unbox<Order>(order).shared, IsTrue(watch));
  const expertd_group_info& info = member->info;
  const char* taken = info.placement == EXPERTD_PLACEMENT_INLINE ? "inline" : "daemon";
  return Tuple(Box(member), taken, info.placement_reason, info.sms, info.slot_bytes,
               info.window_bytes, info.nodes, info.first_local_rank, info.local_ranks,
               info.transport, info.transport_reason, info.warning);
}

void Close(Member& member) { member.Close(); }
void Check(Member& member, Arg lane) { member.Check(lane); }
void Synchronize(Member& member, Arg stream, Arg lane) { member.Synchronize(stream, lane); }
void Reset(Member& member, Arg wait_ms) {
  const int64_t wait = ReadInteger("wait", wait_ms, 0, INT64_MAX);
  member.Reset([&] { return expertd_reset(member.group, wait); });
}

/// `ranks` is a tuple.
void Admit(Member& member, Arg ranks, Arg wait_ms) {
  const int64_t wait = ReadInteger("wait", wait_ms, 0, INT64_MAX);
  std::vector<int32_t> wanted;
  for (Py_ssize_t i = 0; i < PyTuple_Size(ranks); ++i) {
    wanted.push_back(
        Narrow(ReadInteger("ranks", PyTuple_GetItem(ranks, i), 0, member.info.ranks - 1)));
  }
  member.Reset(
      [&] { return expertd_admit(member.group, wanted.data(), Narrow(std::ssize(wanted)), wait); });
}

void Mask(Member& member, Arg rank) {
  member.RequireOpen();
  const int32_t number = Narrow(ReadInteger("rank", rank, 0, member.info.ranks - 1));
  member.Wait([&] { return expertd_mask(member.group, number); });
}

Object Waiting(Member& member) {
  member.RequireOpen();
  int32_t ranks = 0;
  Succeed(expertd_waiting(member.group, &ranks));
  return ToPython(ranks);
}

Object Masked(Member& member) {
  const Object seen = member.ViewOf(member.info.masked, Type::kInt32);
  return Tuple(seen, std::exchange(member.found_masked, false));
}

Object WaitedNs(Member& member) { return member.ViewOf(member.info.waited_ns, Type::kInt64); }

Object Allocate(Member& member, Arg bytes) {
  return member.Allocate(ReadInteger("shape", bytes, 0, INT64_MAX));
}

void Barrier(Member& member, Arg lane, Arg stream) {
  const Call call(member, lane, ToPython(0).get(), stream);
  member.Queue([&] { return expertd_barrier(member.group, &call.launch); });
  call.CheckOnCpu();
}

template <auto kOperation>
void Pipe(Member& member, Arg given, Arg peer, Arg lane, Arg sms, Arg stream) {
  Call call(member, lane, sms, stream);
  const Tensor tensor = call.device.Read("tensor", given);
  if (!tensor.here || !tensor.contiguous) tensor.Refuse(call.device.On("contiguous"));
  expertd_pipe_args args{.size = sizeof args,
                         .peer = ReadCount("peer", peer),
                         .buffer = tensor.data,
                         .bytes = tensor.elements * tensor.item_bytes};
  call.Run(kOperation, args);
}

Object CreateOrder(Arg device) { return Box(Order(device)); }

void Follow(Arg box, Arg stream) {
  const Order& order = Unbox<Order>(box);
  order.Follow(order.device.StreamOf(stream));
}

void Fork(Arg box, Arg stream) {
  const Order& order = Unbox<Order>(box);
  order.Fork(order.device.StreamOf(stream), order.device.StreamOf(Py_None));
}

Object CurrentStream(Arg box) { return Unbox<Order>(box).CurrentStream(); }
Object SideStream(Arg box) { return Unbox<Order>(box).SideStream(); }

/// Python's function for one above, whose arguments are all positional.
template <auto kFunction, class = decltype(kFunction)>
struct Entry;

template <auto kFunction, class Result, class First, class... Others>
struct Entry<kFunction, Result (*)(First, Others...)> {
  static constexpr bool kOfMember = std::is_same_v<First, Member&>;

  static PyObject* Run(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
    if (count != 1 + sizeof...(Others)) return RefuseCount(1 + sizeof...(Others));
    Member* member = nullptr;
    return ForPython(member, [&] {
      if constexpr (kOfMember) member = Unbox<MemberPtr>(arguments[0]).get();
      return Invoke(member, arguments, std::index_sequence_for<Others...>());
    });
  }

  template <size_t... kIndices>
  static Result Invoke(Member* member, PyObject* const* arguments,
                       std::index_sequence<kIndices...> /*indices*/) {
    if constexpr (kOfMember) {
      return kFunction(*member, arguments[kIndices + 1]...);
    } else {
      return kFunction(arguments[0], arguments[kIndices + 1]...);
    }
  }
};

template <auto kFunction>
PyMethodDef Define(const char* name) {
  const auto run = reinterpret_cast<void (*)()>(Entry<kFunction>::Run);
  return {name, reinterpret_cast<PyCFunction>(run), METH_FASTCALL, nullptr};
}

PyMethodDef functions[] = {Define<Join>("join"),
                           Define<Close>("close"),
                           Define<Check>("check"),
                           Define<Synchronize>("synchronize"),
                           Define<Reset>("reset"),
                           Define<Admit>("admit"),
                           Define<Mask>("mask"),
                           Define<Masked>("masked"),
                           Define<Waiting>("waiting"),
                           Define<WaitedNs>("waited_ns"),
                           Define<Allocate>("allocate"),
                           Define<Barrier>("barrier"),
                           Define<Pipe<expertd_send>>("send"),
                           Define<Pipe<expertd_receive>>("receive"),
                           Define<DispatchByExpert>("dispatch_by_expert"),
                           Define<Dispatch>("dispatch"),
                           Define<Redispatch>("redispatch"),
                           Define<Count>("count"),
                           Define<Tally>("tally"),
                           Define<Combine>("combine"),
                           Define<NewShortcut>("shortcut"),
                           Define<CreateOrder>("create_order"),
                           Define<Follow>("follow"),
                           Define<Fork>("fork"),
                           Define<CurrentStream>("current_stream"),
                           Define<SideStream>("side_stream"),
                           Define<NewTurn>("turn"),
                           Define<RecordEvent>("record_event"),
                           Define<AwaitEvent>("await_event"),
                           Define<LendEvent>("lend_event"),
                           Define<SlotBytes>("slot_bytes"),
                           Define<StagingBytes>("staging_bytes"),
                           Define<WindowBytes>("window_bytes"),
                           Define<LocalExperts>("local_experts"),
                           Define<HandleOffsets>("handle_offsets"),
                           {}};

PyModuleDef definition{PyModuleDef_HEAD_INIT, "expertd._binding", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit__binding() {
  return ForPython(nullptr, [] {
    Package::Import();
    ImportTorch();
    Allocation::Import();
    return Object::Own(PyModule_Create(&definition));
  });
}

}  // namespace expertd::binding
