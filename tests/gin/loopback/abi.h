// What NCCL expects of a network plugin. It installs no header for this. Entries that it never
// calls for GIN's proxy backend are null, and have no type here.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <cstdint>

namespace expertd::test::loopback {

/// The room for a listener's address.
constexpr size_t kAddressBytes = 128;
/// Kinds of memory, as bits.
constexpr int kHostMemory = 1;
constexpr int kGpuMemory = 2;
/// Kinds of device.
constexpr int kPlainDevice = 0;
constexpr int kGinProxyDevice = 2;
/// NCCL's queue to a peer has this many entries for each of Properties::max_receives.
constexpr int kEntriesOfReceive = 32;

/// `kParts` is 4 in the plugin interfaces of version 11, and 8 in later ones.
template <int kParts>
struct Properties {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int memory_kinds;
  int global_registration;
  int must_flush;
  int megabits;
  int port;
  float latency;
  int max_connections;
  int max_receives;
  int device_kind;
  int device_version;
  int part_count;
  int parts[kParts];
  size_t max_message_bytes;
  size_t max_collective_bytes;
  int max_grouped_requests;
};

using Unused = void (*)();
using Start = ncclResult_t (*)(void** instance);
using Count = ncclResult_t (*)(int* devices);
template <int kParts>
using Describe = ncclResult_t (*)(int device, Properties<kParts>* properties);
using Listen = ncclResult_t (*)(void* instance, int device, void* address, void** listener);
using Connect = ncclResult_t (*)(void* instance, void* addresses[], int ranks, int rank,
                                 void* listener, void** connection);
using Deregister = ncclResult_t (*)(void* connection, void* region);
using Test = ncclResult_t (*)(void* connection, void* request, int* done);
using Close = ncclResult_t (*)(void* object);

/// ncclNetPlugin_v11. NCCL takes GIN only from a library that is its network too, and connects
/// that network only for a collective.
struct NetV11 {
  const char* name;
  Start start;
  Count count;
  Describe<4> describe;
  Unused transfers[16];
  Close finish;
  Unused set_attributes;
};

/// ncclGinPlugin_v11, which NCCL 2.28 uses. Each context is a connection.
struct GinV11 {
  const char* name;
  Start start;
  Count count;
  Describe<4> describe;
  Listen listen;
  Connect connect;
  Unused create_context;
  ncclResult_t (*add_region)(void* connection, void* base, size_t bytes, int memory_kind,
                             uint64_t flags, void** region, void** region_for_kernels);
  Unused add_dma_buf;
  Deregister remove_region;
  Unused destroy_context;
  Close close_connection;
  Close close_listener;
  ncclResult_t (*put)(void* connection, uint64_t from, void* source, size_t bytes, uint64_t to,
                      void* target, uint32_t peer, void** request);
  ncclResult_t (*put_and_signal)(void* connection, uint64_t from, void* source, size_t bytes,
                                 uint64_t to, void* target, uint32_t peer, uint64_t signal_at,
                                 void* signals, uint64_t rise, uint32_t operation, void** request);
  Test test;
  Unused progress;
  Unused last_error;
  Close finish;
};

/// ncclRmaPlugin_v14, which NCCL 2.30.7 uses. A connection has several contexts.
struct RmaV14 {
  const char* name;
  Start start;
  Count count;
  Describe<8> describe;
  Listen listen;
  Connect connect;
  ncclResult_t (*create_contexts)(void* connection, void* settings, void** contexts);
  ncclResult_t (*add_region)(void* connection, void* base, size_t bytes, int memory_kind,
                             uint64_t flags, void** region);
  Unused add_dma_buf;
  Deregister remove_region;
  Close destroy_contexts;
  Close close_connection;
  Close close_listener;
  ncclResult_t (*put)(void* contexts, int context, uint64_t from, void* source, size_t bytes,
                      uint64_t to, void* target, uint32_t peer, void** request);
  ncclResult_t (*put_and_signal)(void* contexts, int context, uint64_t from, void* source,
                                 size_t bytes, uint64_t to, void* target, uint32_t peer,
                                 uint64_t signal_at, void* signals, uint64_t rise,
                                 uint32_t operation, bool strong, void** request);
  Unused get;
  Unused flush;
  Test test;
  Unused progress;
  Unused last_error;
  Close finish;
};

}  // namespace expertd::test::loopback
