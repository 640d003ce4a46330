// The firmware commands that DEVX passes to the NIC. rdma-core installs no header for them: the
// places of their fields are those of the mlx5 Programmer's Reference Manual.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace expertd::mlx5 {

/// Bits are counted from the top of a command's first byte.
struct Field {
  int first;
  int bits;
};

template <size_t kBytes>
struct Message {
  alignas(8) std::array<uint8_t, kBytes> bytes{};

  /// The field must still be 0.
  Message& Set(Field field, uint64_t value) {
    for (int bit = field.first + field.bits - 1; bit >= field.first; --bit, value >>= 1) {
      bytes[bit / 8] |= (value & 1) << (7 - bit % 8);
    }
    return *this;
  }
  uint64_t Get(Field field) const {
    uint64_t value = 0;
    for (int bit = field.first; bit < field.first + field.bits; ++bit) {
      value = value << 1 | (bytes[bit / 8] >> (7 - bit % 8) & 1);
    }
    return value;
  }
};

/// All commands that make or change a queue have one size, and so have their answers.
using FirmwareCommand = Message<272>;
using FirmwareAnswer = Message<16>;
using FirmwareQuery = Message<16>;
using Capabilities = Message<16 + 4096>;

constexpr uint64_t kQueryHcaCap = 0x100;
constexpr uint64_t kCreateCq = 0x400;
constexpr uint64_t kCreateQp = 0x500;
constexpr uint64_t kResetToInit = 0x502;
constexpr uint64_t kInitToReadyToReceive = 0x503;
constexpr uint64_t kReadyToReceiveToReadyToSend = 0x504;
constexpr uint64_t kQueryLag = 0x842;

constexpr Field kOpcode{0x00, 16};
constexpr Field kOpMod{0x30, 16};
constexpr Field kStatus{0x00, 8};
constexpr Field kSyndrome{0x20, 32};
/// Of the queue that an answer has made, or that a command changes.
constexpr Field kNumber{0x48, 24};

/// The answers to QUERY_HCA_CAP and QUERY_LAG. The names are the manual's, here and below.
namespace query {
constexpr Field kInit2LagTxPortAffinity{0x278, 1};
constexpr Field kNumLagPorts{0x2fc, 4};
constexpr Field kLagState{0x5d, 3};

/// The kOpMod that asks for the general capabilities as they are now.
constexpr uint64_t kCurrentGeneral = 1;
}  // namespace query

/// CREATE_CQ.
namespace cq {
constexpr Field kDbrUmemValid{0x86, 1};
constexpr Field kCc{0x8b, 1};
constexpr Field kOi{0x8e, 1};
constexpr Field kDbrUmemId{0xa0, 32};
constexpr Field kLogCqSize{0xe3, 5};
constexpr Field kUarPage{0xe8, 24};
constexpr Field kCEqn{0x138, 8};
constexpr Field kDbrAddr{0x240, 64};
constexpr Field kCqUmemOffset{0x280, 64};
constexpr Field kCqUmemId{0x2c0, 32};
constexpr Field kCqUmemValid{0x2e0, 1};
}  // namespace cq

/// CREATE_QP, and the commands that change a queue pair's state.
namespace qp {
constexpr Field kOptParamMask{0x80, 32};
constexpr Field kLagTxPortAffinity{0xc4, 4};
constexpr Field kSt{0xc8, 8};
constexpr Field kPmState{0xd3, 2};
constexpr Field kPd{0xe8, 24};
constexpr Field kMtu{0x100, 3};
constexpr Field kLogMsgMax{0x103, 5};
constexpr Field kLogSqSize{0x111, 4};
constexpr Field kTsFormat{0x118, 2};
constexpr Field kUarPage{0x128, 24};
constexpr Field kRemoteQpn{0x168, 24};
constexpr Field kPkeyIndex{0x190, 16};
constexpr Field kGrh{0x1a8, 1};
constexpr Field kRlid{0x1b0, 16};
constexpr Field kAckTimeout{0x1c0, 5};
constexpr Field kSrcAddrIndex{0x1c8, 8};
constexpr Field kHopLimit{0x1d8, 8};
constexpr Field kTclass{0x1e4, 8};
/// The first of 16 bytes.
constexpr Field kRgidRip{0x200, 8};
constexpr Field kDscp{0x28a, 6};
constexpr Field kUdpSport{0x290, 16};
constexpr Field kEthPrio{0x2a1, 3};
constexpr Field kSl{0x2a4, 4};
constexpr Field kVhcaPortNum{0x2a8, 8};
/// The first of 6 bytes.
constexpr Field kRmac{0x2b0, 8};
constexpr Field kLogAckReqFreq{0x440, 4};
constexpr Field kLogSraMax{0x448, 3};
constexpr Field kRetryCount{0x44d, 3};
constexpr Field kNextSendPsn{0x488, 24};
constexpr Field kCqnSnd{0x4a8, 24};
constexpr Field kLogRraMax{0x548, 3};
constexpr Field kAtomicMode{0x54c, 4};
constexpr Field kRwe{0x551, 1};
constexpr Field kRae{0x552, 1};
constexpr Field kNextRcvPsn{0x568, 24};
constexpr Field kCqnRcv{0x5a8, 24};
constexpr Field kDbrAddr{0x5c0, 64};
constexpr Field kRqType{0x625, 3};
constexpr Field kDbrUmemValid{0x743, 1};
constexpr Field kDbrUmemId{0x7e0, 32};
constexpr Field kWqUmemOffset{0x800, 64};
constexpr Field kWqUmemId{0x840, 32};
constexpr Field kWqUmemValid{0x860, 1};

constexpr uint64_t kReliableConnection = 0;
constexpr uint64_t kMigrated = 3;
constexpr uint64_t kDefaultTimestamps = 1;
constexpr uint64_t kNoReceiveQueue = 3;
constexpr uint64_t kStandardAtomics = 1;
/// Bits of kOptParamMask.
constexpr uint64_t kSetsRae = 1 << 2;
constexpr uint64_t kSetsRwe = 1 << 3;
constexpr uint64_t kSetsLagTxPortAffinity = 1 << 15;
}  // namespace qp

}  // namespace expertd::mlx5
