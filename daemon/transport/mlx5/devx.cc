#include "daemon/transport/mlx5/devx.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace expertd::mlx5 {
namespace {

constexpr int kLogPacketsForAnAck = 8;
/// Both ends must allow as many, so it is not taken from either NIC.
constexpr int kAdditionsInFlight = 16;

int Log2(uint64_t value) { return std::countr_zero(value); }

absl::Status Refusal(const char* what, int error, const FirmwareAnswer& answer) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "cannot %s: %s (firmware status 0x%x, syndrome 0x%x)", what,
      std::generic_category().message(error), answer.Get(kStatus), answer.Get(kSyndrome)));
}

}  // namespace

absl::Status Devx::Check(const verbs::Adapter& adapter) {
  EXPERTD_ASSIGN_OR_RETURN(const Library* library, Library::Load());
  const auto lacks = [&](const char* what) {
    return absl::FailedPreconditionError(absl::StrCat(adapter.route.port.nic, " ", what));
  };
  if (!library->mlx5dv_is_supported(adapter.context->device)) {
    return lacks("is no mlx5 NIC; choose one with --verbs-device");
  }
  // The kernel reports atomics only if the NIC adds in the host's byte order.
  if (adapter.limits.atomic_cap == IBV_ATOMIC_NONE ||
      Min(adapter.limits.max_qp_rd_atom, adapter.limits.max_qp_init_rd_atom) < kAdditionsInFlight) {
    return lacks("cannot have 16 atomic additions in flight");
  }
  // libmlx5 opens every context for DEVX where it can.
  if (uint32_t queue = 0; library->mlx5dv_devx_query_eqn(adapter.context.get(), 0, &queue) != 0) {
    return lacks("does not take DEVX commands from this process");
  }
  return absl::OkStatus();
}

absl::StatusOr<Devx> Devx::Open(const verbs::Adapter& adapter, Backend& backend,
                                const QueueMemory& memory) {
  EXPERTD_ASSIGN_OR_RETURN(const Library* library, Library::Load());
  Devx devx(library, adapter);
  ibv_context* context = adapter.context.get();
  mlx5dv_pd inside{};
  mlx5dv_obj objects{.pd = {adapter.domain.get(), &inside}};
  // A completion queue must name an event queue, though it is never armed.
  if (library->mlx5dv_init_obj(&objects, MLX5DV_OBJ_PD) != 0 ||
      library->mlx5dv_devx_query_eqn(context, 0, &devx.event_queue_) != 0) {
    return absl::InternalError("the NIC's driver does not answer DEVX queries");
  }
  devx.domain_number_ = inside.pdn;
  devx.bonded_ports_ = devx.CountBondedPorts();
  // Uncached, so that each store of a kernel is one ring, with no write combining to flush.
  mlx5dv_devx_uar* registers = library->mlx5dv_devx_alloc_uar(context, MLX5DV_UAR_ALLOC_TYPE_NC);
  if (registers == nullptr) return verbs::LastError("allocate a doorbell page");
  devx.registers_.reset(registers, library->mlx5dv_devx_free_uar);
  EXPERTD_RETURN_IF_ERROR(devx.RegisterQueues(backend, memory));
  return devx;
}

/// The kernel spreads the queue pairs of verbs over a bond's ports, but not those of DEVX. Firmware
/// that refuses a query, as that of a virtual function may, is left to choose by itself.
int Devx::CountBondedPorts() const {
  if (!adapter_->route.port.ethernet) return 0;
  const auto ask = [&](const FirmwareQuery& question, auto& answer) {
    return library_->mlx5dv_devx_general_cmd(adapter_->context.get(), &question, sizeof question,
                                             &answer, sizeof answer) == 0;
  };
  FirmwareAnswer bond;
  if (!ask(FirmwareQuery().Set(kOpcode, kQueryLag), bond) || bond.Get(query::kLagState) == 0) {
    return 0;
  }
  Capabilities can;
  if (!ask(FirmwareQuery().Set(kOpcode, kQueryHcaCap).Set(kOpMod, query::kCurrentGeneral), can) ||
      can.Get(query::kInit2LagTxPortAffinity) == 0) {
    return 0;
  }
  return static_cast<int>(can.Get(query::kNumLagPorts));
}

absl::Status Devx::RegisterQueues(Backend& backend, const QueueMemory& memory) {
  // The NIC takes a queue's offset in 64ths of a page, and completion entries are 64 bytes apart.
  constexpr uint64_t kPageBytes = 64 * sizeof(Completion);
  const mlx5dv_devx_umem_in by_address{memory.start(), memory.bytes(), IBV_ACCESS_LOCAL_WRITE,
                                       kPageBytes};
  const auto attempt = [&](mlx5dv_devx_umem_in in) -> absl::Status {
    EXPERTD_ASSIGN_OR_RETURN(
        memory_, verbs::Own(library_->mlx5dv_devx_umem_reg_ex(adapter_->context.get(), &in),
                            library_->mlx5dv_devx_umem_dereg,
                            "register the queues (on a GPU that needs dma-buf or nvidia-peermem)"));
    return absl::OkStatus();
  };
  if (const auto fd = backend.ExportDmaBuf(memory.start(), memory.bytes()); fd.ok()) {
    mlx5dv_devx_umem_in by_dma_buf = by_address;
    by_dma_buf.addr = nullptr;
    by_dma_buf.comp_mask = MLX5DV_UMEM_MASK_DMABUF;
    by_dma_buf.dmabuf_fd = fd->get();
    if (attempt(by_dma_buf).ok()) return absl::OkStatus();
  }
  return attempt(by_address);
}

absl::StatusOr<Owned<mlx5dv_devx_obj>> Devx::Make(const FirmwareCommand& command, const char* what,
                                                  uint32_t& number) const {
  FirmwareAnswer answer;
  mlx5dv_devx_obj* object = library_->mlx5dv_devx_obj_create(
      adapter_->context.get(), &command, sizeof command, &answer, sizeof answer);
  if (object == nullptr) return Refusal(what, errno, answer);
  number = answer.Get(kNumber);
  return Owned<mlx5dv_devx_obj>(object, library_->mlx5dv_devx_obj_destroy);
}

absl::Status Devx::Change(const QueuePair& own, uint64_t opcode, FirmwareCommand command) const {
  command.Set(kOpcode, opcode).Set(kNumber, own.number);
  FirmwareAnswer answer;
  const int error = library_->mlx5dv_devx_obj_modify(own.pair.get(), &command, sizeof command,
                                                     &answer, sizeof answer);
  return error == 0 ? absl::OkStatus() : Refusal("connect a queue pair", error, answer);
}

absl::StatusOr<QueuePair> Devx::Create(const QueueMemory::Places& places, uint32_t depth) const {
  QueuePair own{};
  FirmwareCommand completions;
  completions.Set(kOpcode, kCreateCq)
      .Set(cq::kLogCqSize, 0)
      .Set(cq::kCc, 1)  // Every completion goes to the first entry,
      .Set(cq::kOi, 1)  // and nobody has to consume the one before.
      .Set(cq::kCEqn, event_queue_)
      .Set(cq::kUarPage, registers_->page_id)
      .Set(cq::kCqUmemValid, 1)
      .Set(cq::kCqUmemId, memory_->umem_id)
      .Set(cq::kCqUmemOffset, places.completion)
      .Set(cq::kDbrUmemValid, 1)
      .Set(cq::kDbrUmemId, memory_->umem_id)
      .Set(cq::kDbrAddr, places.completion_record);
  uint32_t completions_number = 0;
  EXPERTD_ASSIGN_OR_RETURN(own.completions,
                           Make(completions, "create a completion queue", completions_number));

  FirmwareCommand pair;
  pair.Set(kOpcode, kCreateQp)
      .Set(qp::kSt, qp::kReliableConnection)
      .Set(qp::kPmState, qp::kMigrated)
      .Set(qp::kTsFormat, qp::kDefaultTimestamps)
      .Set(qp::kPd, domain_number_)
      .Set(qp::kUarPage, registers_->page_id)
      .Set(qp::kRqType, qp::kNoReceiveQueue)
      .Set(qp::kLogSqSize, Log2(depth))
      .Set(qp::kCqnSnd, completions_number)
      .Set(qp::kCqnRcv, completions_number)
      .Set(qp::kWqUmemValid, 1)
      .Set(qp::kWqUmemId, memory_->umem_id)
      .Set(qp::kWqUmemOffset, places.slots)
      .Set(qp::kDbrUmemValid, 1)
      .Set(qp::kDbrUmemId, memory_->umem_id)
      .Set(qp::kDbrAddr, places.record);
  EXPERTD_ASSIGN_OR_RETURN(own.pair, Make(pair, "create a queue pair", own.number));

  FirmwareCommand init;
  init.Set(qp::kPmState, qp::kMigrated)
      .Set(qp::kVhcaPortNum, adapter_->route.port.number)
      .Set(qp::kPkeyIndex, adapter_->route.pkey_index)
      .Set(qp::kRwe, 1);
  EXPERTD_RETURN_IF_ERROR(Change(own, kResetToInit, init));
  return own;
}

absl::Status Devx::SetAddress(FirmwareCommand& command, const verbs::Address& there) const {
  const ibv_ah_attr address = verbs::PathTo(adapter_->route, there);
  command.Set(qp::kVhcaPortNum, address.port_num);
  if (address.is_global != 0) {
    std::ranges::copy(address.grh.dgid.raw, &command.bytes[qp::kRgidRip.first / 8]);
    command.Set(qp::kSrcAddrIndex, address.grh.sgid_index)
        .Set(qp::kHopLimit, address.grh.hop_limit);
  }
  if (there.ethernet == 0) {
    command.Set(qp::kRlid, address.dlid).Set(qp::kSl, address.sl).Set(qp::kGrh, address.is_global);
    if (address.is_global != 0) command.Set(qp::kTclass, address.grh.traffic_class);
    return absl::OkStatus();
  }
  // An address handle has the kernel find the next hop's MAC, and picks a UDP port for RoCE v2.
  EXPERTD_ASSIGN_OR_RETURN(const auto handle, verbs::HandleTo(*adapter_, there));
  mlx5dv_ah inside{};
  mlx5dv_obj objects{.ah = {handle.get(), &inside}};
  if (library_->mlx5dv_init_obj(&objects, MLX5DV_OBJ_AH) != 0) {
    return absl::InternalError("cannot read an address handle");
  }
  std::ranges::copy(inside.av->rmac, &command.bytes[qp::kRmac.first / 8]);
  command.Set(qp::kUdpSport, be16toh(inside.av->rlid))
      .Set(qp::kEthPrio, address.sl)
      .Set(qp::kDscp, address.grh.traffic_class >> 2);
  return absl::OkStatus();
}

absl::Status Devx::Connect(const QueuePair& own, const verbs::Address& here,
                           const verbs::Address& there, uint32_t remote, uint8_t timeout_exponent,
                           int turn) const {
  if (here.ethernet != there.ethernet) {
    return absl::FailedPreconditionError(
        "one port is InfiniBand and the other RoCE; choose with --verbs-device");
  }
  FirmwareCommand receive;
  receive.Set(qp::kRemoteQpn, remote)
      .Set(qp::kMtu, Min(here.mtu, there.mtu))
      .Set(qp::kNextRcvPsn, there.first_packet)
      .Set(qp::kLogMsgMax, Log2(kMaxPutBytes))
      .Set(qp::kLogRraMax, Log2(kAdditionsInFlight))
      .Set(qp::kAtomicMode, qp::kStandardAtomics)
      .Set(qp::kRwe, 1)
      .Set(qp::kRae, 1);
  uint64_t options = qp::kSetsRwe | qp::kSetsRae;
  if (bonded_ports_ != 0) {
    options |= qp::kSetsLagTxPortAffinity;
    receive.Set(qp::kLagTxPortAffinity, 1 + turn % bonded_ports_);
  }
  receive.Set(qp::kOptParamMask, options);
  EXPERTD_RETURN_IF_ERROR(SetAddress(receive, there));
  EXPERTD_RETURN_IF_ERROR(Change(own, kInitToReadyToReceive, receive));

  FirmwareCommand send;
  send.Set(qp::kLogSraMax, Log2(kAdditionsInFlight))
      .Set(qp::kLogAckReqFreq, kLogPacketsForAnAck)
      .Set(qp::kAckTimeout, timeout_exponent)
      .Set(qp::kNextSendPsn, here.first_packet)
      .Set(qp::kRetryCount, verbs::kRetries);
  return Change(own, kReadyToReceiveToReadyToSend, send);
}

}  // namespace expertd::mlx5
