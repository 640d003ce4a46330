// The stand-in for libmlx5, and for the firmware behind it. It takes the places of fields from the
// product, having no other source: what it checks is their values, and the order of commands.
#include <algorithm>
#include <cerrno>

#include "daemon/transport/mlx5/commands.h"
#include "tests/mlx5/model/context.h"

/// A completion queue, or a queue pair with the command that it last took.
struct mlx5dv_devx_obj {
  ibv_context* context;
  uint64_t state;
  uint32_t number;
};

namespace expertd::test::mlx5 {
namespace {

using namespace expertd::mlx5;  // NOLINT(google-build-using-namespace)

struct Memory : mlx5dv_devx_umem {
  ibv_context* context;
};

void Require(bool holds, const char* otherwise) {
  if (!holds) Violation(otherwise);
}

const FirmwareCommand& CommandAt(const void* in, size_t bytes) {
  Require(bytes == sizeof(FirmwareCommand), "a command has the wrong size");
  return *static_cast<const FirmwareCommand*>(in);
}

std::byte* Place(const Context& context, uint64_t memory, uint64_t offset, uint64_t bytes) {
  const auto found = context.memories.find(memory);
  Require(found != context.memories.end() && offset + bytes <= found->second.size(),
          "a queue lies outside registered memory");
  Require(offset % std::min<uint64_t>(bytes, 64) == 0, "a queue is misaligned");
  return found->second.data() + offset;
}

uint32_t CreateCompletionQueue(Context& context, const FirmwareCommand& in) {
  Require(in.Get(cq::kLogCqSize) == 0 && in.Get(cq::kCc) == 1 && in.Get(cq::kOi) == 1,
          "the model has only collapsed completion queues that ignore overruns");
  Require(in.Get(cq::kCEqn) == kEventQueue && in.Get(cq::kUarPage) == kRegisterPage,
          "a completion queue names no event queue or no page");
  Place(context, in.Get(cq::kDbrUmemId), in.Get(cq::kDbrAddr), 8);
  context.completion_queues[++context.last_number] =
      Place(context, in.Get(cq::kCqUmemId), in.Get(cq::kCqUmemOffset), sizeof(mlx5_cqe64));
  return context.last_number;
}

uint32_t CreateQueuePair(Context& context, const FirmwareCommand& in) {
  Require(in.Get(qp::kSt) == 0 && in.Get(qp::kRqType) == 3,
          "the model has only reliable connections without a receive queue");
  Require(in.Get(qp::kPd) == kDomainNumber && in.Get(qp::kUarPage) == kRegisterPage,
          "a queue pair names no domain or no page");
  const auto completions = context.completion_queues.find(in.Get(qp::kCqnSnd));
  Require(completions != context.completion_queues.end(), "a queue pair has no completion queue");
  const uint32_t depth = 1 << in.Get(qp::kLogSqSize);
  return context.nic.CreatePair({Place(context, in.Get(qp::kWqUmemId), in.Get(qp::kWqUmemOffset),
                                       uint64_t{depth} * MLX5_SEND_WQE_BB),
                                 Place(context, in.Get(qp::kDbrUmemId), in.Get(qp::kDbrAddr), 8),
                                 completions->second, depth});
}

Endpoint Destination(const Context& context, const FirmwareCommand& in) {
  Require(in.Get(qp::kRwe) == 1 && in.Get(qp::kRae) == 1 && in.Get(qp::kAtomicMode) != 0,
          "a queue pair takes no writes or no additions");
  Require(in.Get(qp::kVhcaPortNum) == 1 && in.Get(qp::kMtu) == IBV_MTU_4096, "a path is wrong");
  Require(context.partition == 0 || in.Get(qp::kGrh) == 1, "a path lacks the GRH");
  const auto pair = static_cast<uint32_t>(in.Get(qp::kRemoteQpn));
  if (!context.ethernet) return {static_cast<uint16_t>(in.Get(qp::kRlid)), pair};
  const uint8_t* gid = &in.bytes[qp::kRgidRip.first / 8];
  const uint16_t nic = gid[14] << 8 | gid[15];
  Require(std::ranges::equal(GidOf(nic, true), std::span(gid, 16)) &&
              std::ranges::equal(MacOf(nic), std::span(&in.bytes[qp::kRmac.first / 8], 6)),
          "a path's GID and MAC are not those of one NIC");
  Require(in.Get(qp::kSrcAddrIndex) != kRoceV2Gid ||
              (in.Get(qp::kUdpSport) >= 0xc000 && in.Get(qp::kHopLimit) != 0),
          "a RoCE v2 path has no UDP port or no hop limit");
  return {nic, pair};
}

void RecordAffinity(const Context& context, const FirmwareCommand& in) {
  const uint64_t port = in.Get(qp::kLagTxPortAffinity);
  const bool set = (in.Get(qp::kOptParamMask) & qp::kSetsLagTxPortAffinity) != 0;
  Require(!set || (context.takes_affinity != 0 && port >= 1 && port <= context.bonded_ports),
          "a queue pair has an affinity that the NIC cannot give it");
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  expertd_mlx5_model_affinities()->push_back(set ? static_cast<int>(port) : 0);
}

}  // namespace

extern "C" {

std::vector<int>* expertd_mlx5_model_affinities() {
  static std::vector<int> affinities;
  return &affinities;
}

int mlx5dv_devx_general_cmd(ibv_context* context, const void* in, size_t bytes, void* out,
                            size_t room) {
  Require(bytes == sizeof(FirmwareQuery), "a query has the wrong size");
  const auto& question = *static_cast<const FirmwareQuery*>(in);
  const Context& self = Context::Of(context);
  if (question.Get(kOpcode) == kQueryLag && room == sizeof(FirmwareAnswer)) {
    static_cast<FirmwareAnswer*>(out)->Set(query::kLagState, self.bonded_ports != 0 ? 1 : 0);
    return 0;
  }
  Require(question.Get(kOpcode) == kQueryHcaCap && question.Get(kOpMod) == query::kCurrentGeneral &&
              room == sizeof(Capabilities),
          "the model cannot answer such a query");
  // A NIC says how many ports it could bond even while it is no bond.
  static_cast<Capabilities*>(out)
      ->Set(query::kInit2LagTxPortAffinity, self.takes_affinity)
      .Set(query::kNumLagPorts, std::max(self.bonded_ports, 2U));
  return 0;
}

bool mlx5dv_is_supported(ibv_device*) { return true; }

int mlx5dv_init_obj(mlx5dv_obj* objects, uint64_t kind) {
  if (kind == MLX5DV_OBJ_PD) {
    objects->pd.out->pdn = kDomainNumber;
  } else if (kind == MLX5DV_OBJ_AH) {
    objects->ah.out->av = &static_cast<AddressHandle*>(objects->ah.in)->vector;
  } else {
    return EOPNOTSUPP;
  }
  return 0;
}

int mlx5dv_devx_query_eqn(ibv_context*, uint32_t, uint32_t* number) {
  *number = kEventQueue;
  return 0;
}

mlx5dv_devx_uar* mlx5dv_devx_alloc_uar(ibv_context* context, uint32_t) {
  const Nic& nic = Context::Of(context).nic;
  return new mlx5dv_devx_uar{nic.doorbell(), nic.page(), kRegisterPage};
}

void mlx5dv_devx_free_uar(mlx5dv_devx_uar* registers) { delete registers; }

mlx5dv_devx_umem* mlx5dv_devx_umem_reg_ex(ibv_context* context, mlx5dv_devx_umem_in* in) {
  if ((in->comp_mask & MLX5DV_UMEM_MASK_DMABUF) != 0) {
    errno = EOPNOTSUPP;
    return nullptr;
  }
  Context& self = Context::Of(context);
  self.memories[++self.last_number] = {static_cast<std::byte*>(in->addr), in->size};
  return new Memory{{self.last_number}, context};
}

int mlx5dv_devx_umem_dereg(mlx5dv_devx_umem* registered) {
  const auto* memory = static_cast<Memory*>(registered);
  Context& context = Context::Of(memory->context);
  Require(context.completion_queues.empty(), "memory is released before its queues");
  context.memories.erase(memory->umem_id);
  delete memory;
  return 0;
}

mlx5dv_devx_obj* mlx5dv_devx_obj_create(ibv_context* context, const void* in, size_t bytes,
                                        void* out, size_t) {
  const FirmwareCommand& command = CommandAt(in, bytes);
  const uint64_t opcode = command.Get(kOpcode);
  Require(opcode == kCreateCq || opcode == kCreateQp, "the model cannot make such an object");
  const uint32_t number = opcode == kCreateCq ? CreateCompletionQueue(Context::Of(context), command)
                                              : CreateQueuePair(Context::Of(context), command);
  if (number == 0) return nullptr;
  static_cast<FirmwareAnswer*>(out)->Set(kNumber, number);
  return new mlx5dv_devx_obj{context, opcode, number};
}

int mlx5dv_devx_obj_modify(mlx5dv_devx_obj* pair, const void* in, size_t bytes, void*, size_t) {
  const FirmwareCommand& command = CommandAt(in, bytes);
  const uint64_t next = pair->state == kCreateQp ? kResetToInit : pair->state + 1;
  Require(command.Get(kOpcode) == next && command.Get(kNumber) == pair->number,
          "a queue pair skips a state");
  pair->state = next;
  Context& context = Context::Of(pair->context);
  Require(next != kResetToInit || command.Get(qp::kPkeyIndex) == context.partition,
          "a queue pair is in another partition");
  if (next == kInitToReadyToReceive) {
    RecordAffinity(context, command);
    context.nic.Connect(pair->number, Destination(context, command));
  }
  return 0;
}

int mlx5dv_devx_obj_destroy(mlx5dv_devx_obj* object) {
  Context& context = Context::Of(object->context);
  if (object->state == kCreateCq) {
    context.completion_queues.erase(object->number);
  } else {
    context.nic.DestroyPair(object->number);
  }
  delete object;
  return 0;
}

}  // extern "C"
}  // namespace expertd::test::mlx5
