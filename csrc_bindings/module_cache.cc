#include "module_cache.h"

#include <map>
#include <utility>

#include "driver.h"

namespace jax_msa {
namespace {

// Lets this thread load code while its stream is being captured into a CUDA graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { Driver::Get().cuThreadExchangeStreamCaptureMode(&mode_); }
  // Restoring the mode that the driver has just reported cannot fail.
  ~RelaxedCapture() { Driver::Get().cuThreadExchangeStreamCaptureMode.Unchecked(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace

Kernel& Kernel::Get(int64_t fingerprint) {
  CUcontext context = nullptr;
  Driver::Get().cuCtxGetCurrent(&context);
  // Never destroyed: XLA's threads may still launch while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& kernels = *new std::map<std::pair<CUcontext, int64_t>, Kernel>;
  std::lock_guard lock(mutex);
  return kernels[{context, fingerprint}];
}

bool Kernel::Prepare(const Cubin& cubin, int shared_bytes) {
  // Loading may wait for the device, so no lock that two devices share is held here.
  std::lock_guard lock(mutex_);
  if (function_ && shared_bytes <= shared_bytes_) return false;
  if (!function_) Load(cubin);
  Driver::Get().cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                   shared_bytes);
  shared_bytes_ = shared_bytes;
  return true;
}

void Kernel::Load(const Cubin& cubin) {
  const Driver& driver = Driver::Get();
  RelaxedCapture relaxed;
  image_ = cubin.image;  // aligned, and alive for as long as the driver may read it
  try {
    CUlibrary library = nullptr;
    CUfunction function = nullptr;
    driver.cuLibraryLoadData(&library, image_.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    driver.cuLibraryEnumerateKernels(&kernel_, 1, library);
    driver.cuKernelGetFunction(&function, kernel_);
    function_ = function;
  } catch (const std::runtime_error& error) {
    // An older driver often loads a newer cubin, so its age matters only once it has refused.
    if (driver.version >= cubin.cuda_version) throw;
    throw std::runtime_error(std::string(error.what()) + "; " +
                             DriverTooOld(driver.version, cubin.cuda_version));
  }
}

size_t Kernel::ParameterSize(size_t index) const {
  size_t offset = 0, size = 0;
  Driver::Get().cuKernelGetParamInfo(kernel_, index, &offset, &size);
  return size;
}

}  // namespace jax_msa
