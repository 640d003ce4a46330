// What the CUDA backend's host code makes of a driver's refusals. The linker's --wrap puts a model
// of the driver in the place of the runtime, so these tests need no GPU and never reach one.

#include <array>
#include <map>
#include <string>

#include "daemon/engine/device.h"
#include "kernels/cuda/memory.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

struct Answers {
  int compute_mode = CU_COMPUTEMODE_DEFAULT;
  int under_mps = 0;
  CUresult context = CUDA_SUCCESS;
  CUresult import = CUDA_SUCCESS;
  CUresult inspection = CUDA_SUCCESS;
  /// Between the visible GPU and the one that owns imported memory.
  int atomics = 1;
} answers;

/// Stands for any driver function whose success is all that matters.
CUresult Succeed() { return CUDA_SUCCESS; }

CUresult GetAttribute(int* value, CUdevice_attribute which, CUdevice /*device*/) {
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE ? answers.compute_mode : 0;
  if (which == CU_DEVICE_ATTRIBUTE_MPS_ENABLED) *value = answers.under_mps;
  return CUDA_SUCCESS;
}

CUresult GetErrorString(CUresult result, const char** text) {
  *text = result == CUDA_ERROR_INVALID_DEVICE ? "invalid device ordinal" : "busy or unavailable";
  return CUDA_SUCCESS;
}

CUresult RetainContext(CUcontext* /*context*/, CUdevice /*device*/) { return answers.context; }

CUresult Import(CUmemGenericAllocationHandle* /*handle*/, void* /*fd*/,
                CUmemAllocationHandleType /*type*/) {
  return answers.import;
}

CUresult Inspect(CUmemAllocationProp* properties, CUmemGenericAllocationHandle /*handle*/) {
  properties->location.id = 1;
  return answers.inspection;
}

class CudaRefusals : public testing::Test {
 protected:
  void SetUp() override { answers = {}; }

  static absl::Status MapAPeersWindow() {
    EXPERTD_ASSIGN_OR_RETURN(const auto device, gpu::Device::Open(""));
    return gpu::MapShared(device, std::array{3}, kWindowAlignment).status();
  }
};

TEST_F(CudaRefusals, OfAContextInExclusiveProcessModeComeWithTheRemedy) {
  answers.compute_mode = CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
  EXPECT_OK(gpu::Device::Open("")) << "under MPS that mode admits all clients";
  answers.context = CUDA_ERROR_DEVICE_UNAVAILABLE;
  EXPECT_TRUE(Fails(gpu::Device::Open(""), absl::StatusCode::kFailedPrecondition,
                    {"busy or unavailable", "exclusive-process", "--compute-mode=DEFAULT", "MPS"}));
  answers.context = CUDA_ERROR_OUT_OF_MEMORY;
  EXPECT_TRUE(Fails(gpu::Device::Open(""), absl::StatusCode::kResourceExhausted));
  answers = {.context = CUDA_ERROR_DEVICE_UNAVAILABLE};
  EXPECT_EQ(gpu::Device::Open("").status().message(),
            "cannot create a CUDA context: busy or unavailable");
}

TEST_F(CudaRefusals, OfAContextForLackOfMemoryNameConnectionsOnlyUnderMps) {
  answers.context = CUDA_ERROR_OUT_OF_MEMORY;
  EXPECT_EQ(gpu::Device::Open("").status().message().find("MPS"), std::string::npos);
  answers.under_mps = 1;
  EXPECT_TRUE(Fails(gpu::Device::Open(""), absl::StatusCode::kResourceExhausted,
                    {"MPS", "CUDA_DEVICE_MAX_CONNECTIONS"}));
}

TEST_F(CudaRefusals, OfAnImportKeepTheDriversWords) {
  answers.import = CUDA_ERROR_INVALID_DEVICE;
  EXPECT_TRUE(
      Fails(MapAPeersWindow(), absl::StatusCode::kInvalidArgument, {"invalid device ordinal"}));
}

TEST_F(CudaRefusals, ToNameTheOwnerOfAWindowFailNothing) {
  answers.atomics = 0;
  EXPECT_TRUE(Fails(MapAPeersWindow(), {"NVLink"}));
  answers.inspection = CUDA_ERROR_INVALID_DEVICE;
  EXPECT_OK(MapAPeersWindow());
}

TEST_F(CudaRefusals, ToShowAGpuNameWhatMayHideIt) {
  EXPECT_TRUE(Fails(gpu::Device::Open("GPU-other"), absl::StatusCode::kNotFound,
                    {"GPU-other", "CUDA_VISIBLE_DEVICES", "container", "Slurm"}));
}

TEST_F(CudaRefusals, ToShowAnEngineItsGpuNameTheRankAndTheRemedies) {
  wire::Open request;
  request.mutable_join()->set_backend(v1::BACKEND_CUDA);
  request.mutable_join()->set_device("GPU-other");
  request.mutable_join()->set_rank(3);
  ASSERT_OK_AND_ASSIGN(const Fd board, BoardPage::CreateFile());
  EXPECT_TRUE(Fails(Device::Open(request, board.get()), absl::StatusCode::kNotFound,
                    {"rank 3", "GPU-other", "EXPERTD_SOCKET", "--gpus-per-node"}));
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): --wrap sets the names.
extern "C" {

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** address) {
  const std::map<std::string, void*> functions = {
      {"cuDeviceGetAttribute", reinterpret_cast<void*>(GetAttribute)},
      {"cuDevicePrimaryCtxRetain", reinterpret_cast<void*>(RetainContext)},
      {"cuGetErrorString", reinterpret_cast<void*>(GetErrorString)},
      {"cuMemGetAllocationPropertiesFromHandle", reinterpret_cast<void*>(Inspect)},
      {"cuMemImportFromShareableHandle", reinterpret_cast<void*>(Import)}};
  *address = functions.contains(name) ? functions.at(name) : reinterpret_cast<void*>(Succeed);
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp* properties) {
  properties->major = 9;
  properties->sharedMemPerBlockOptin = 227 << 10;
  return cudaSuccess;
}

/// CUDA 12's name for it.
cudaError_t __wrap_cudaGetDeviceProperties_v2(cudaDeviceProp* properties) {
  return __wrap_cudaGetDeviceProperties(properties);
}

cudaError_t __wrap_cudaDeviceGetP2PAttribute(int* value) {
  *value = answers.atomics;
  return cudaSuccess;
}

cudaError_t __wrap_cudaFuncSetAttribute() { return cudaSuccess; }
cudaError_t __wrap_cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t __wrap_cudaGetLastError() { return cudaSuccess; }
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace expertd::test
