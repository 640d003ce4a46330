// The stand-in for libibverbs.
#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>

#include "tests/mlx5/model/context.h"

namespace expertd::test::mlx5 {
namespace {

const char* Setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

std::array<uint8_t, 16> GidOf(uint16_t nic, bool ethernet) {
  const uint8_t high = nic >> 8;
  const uint8_t low = nic & 0xff;
  // 198.18.0.0/15 is reserved for tests.
  if (ethernet) return {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 198, 18, high, low};
  return {0xfe, 0x80, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, high, low};
}

std::array<uint8_t, 6> MacOf(uint16_t nic) {
  return {2, 0, 0, 0, static_cast<uint8_t>(nic >> 8), static_cast<uint8_t>(nic)};
}

extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  static ibv_device device{
      .node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB, .name = "mlx5_model"};
  static ibv_device* list[] = {&device, nullptr};
  *count = 1;
  return list;
}

void ibv_free_device_list(ibv_device**) {}

ibv_context* ibv_open_device(ibv_device* device) {
  Behaviour behaviour;
  std::sscanf(Setting("EXPERTD_MLX5_MODEL_SEED"), "%lu", &behaviour.seed);
  std::sscanf(Setting("EXPERTD_MLX5_MODEL_FAIL"), "%lu,%hhu", &behaviour.failing_request,
              &behaviour.syndrome);
  std::sscanf(Setting("EXPERTD_MLX5_MODEL_RAIL"), "%d", &behaviour.rail);
  std::sscanf(Setting("EXPERTD_MLX5_MODEL_PATH_MTU"), "%lu", &behaviour.path_mtu);
  auto* context = new Context(behaviour, *Setting("EXPERTD_MLX5_MODEL_INFINIBAND") == '\0');
  context->device = device;
  context->async_fd = context->events.get();
  std::sscanf(Setting("EXPERTD_MLX5_MODEL_PARTITION"), "%u", &context->partition);
  std::sscanf(Setting("EXPERTD_MLX5_MODEL_LOSE"), "%d", &context->datagrams_to_lose);
  std::sscanf(Setting("EXPERTD_MLX5_MODEL_BOND"), "%u,%u", &context->bonded_ports,
              &context->takes_affinity);
  return context;
}

int ibv_close_device(ibv_context* context) {
  if (!Context::Of(context).memories.empty()) Violation("a context is closed before its objects");
  delete &Context::Of(context);
  return 0;
}

int ibv_get_async_event(ibv_context*, ibv_async_event*) { return -1; }

int ibv_query_device(ibv_context*, ibv_device_attr* limits) {
  *limits = {.max_qp_rd_atom = 16,
             .max_qp_init_rd_atom = 16,
             .atomic_cap = IBV_ATOMIC_HCA,
             .phys_port_cnt = 1};
  return 0;
}

// The parentheses keep the header's macro of this name away.
int(ibv_query_port)(ibv_context* context, uint8_t, _compat_ibv_port_attr* attributes) {
  const Context& self = Context::Of(context);
  auto& port = *reinterpret_cast<ibv_port_attr*>(attributes);
  port.state = IBV_PORT_ACTIVE;
  port.active_mtu = IBV_MTU_4096;
  port.gid_tbl_len = 2;
  port.flags = self.partition != 0 ? IBV_QPF_GRH_REQUIRED : 0;
  port.lid = self.ethernet ? 0 : self.nic.address();
  port.link_layer = self.ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  return 0;
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t, uint32_t,
                             size_t) {
  const Context& self = Context::Of(context);
  const auto gid = std::bit_cast<ibv_gid>(GidOf(self.nic.address(), self.ethernet));
  entries[0] = {gid, 0, 1, self.ethernet ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_IB};
  entries[kRoceV2Gid] = {gid, kRoceV2Gid, 1, IBV_GID_TYPE_ROCE_V2};
  return self.ethernet ? 2 : 1;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context}; }

int ibv_dealloc_pd(ibv_pd* domain) {
  delete domain;
  return 0;
}

/// As with nvidia-peermem, it takes a GPU's addresses too.
ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* start, size_t bytes, uint64_t address,
                         unsigned access) {
  const uint32_t key = Context::Of(domain->context).nic.Register(start, bytes, address, access);
  return new ibv_mr{domain->context, domain, start, bytes, 0, key, key};
}

int ibv_dereg_mr(ibv_mr* region) {
  Context::Of(region->context).nic.Deregister(region->lkey);
  delete region;
  return 0;
}

ibv_ah* ibv_create_ah(ibv_pd* domain, ibv_ah_attr* path) {
  auto* handle = new AddressHandle{{domain->context, domain}};
  const uint8_t* gid = path->grh.dgid.raw;
  handle->nic = Context::Of(domain->context).ethernet ? gid[14] << 8 | gid[15] : path->dlid;
  std::ranges::copy(MacOf(handle->nic), handle->vector.rmac);
  handle->vector.rlid = path->grh.sgid_index == kRoceV2Gid ? htobe16(0xc123) : 0;
  return handle;
}

int ibv_destroy_ah(ibv_ah* handle) {
  delete static_cast<AddressHandle*>(handle);
  return 0;
}

}  // extern "C"
}  // namespace expertd::test::mlx5
