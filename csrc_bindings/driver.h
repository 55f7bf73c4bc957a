// The CUDA driver, opened on first use so that the launcher loads on machines without one.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

namespace jax_msa {

// Throws an error that names the driver call and its result.
[[noreturn]] void ThrowDriverError(const char* call, CUresult result);

// A driver function that throws where it would return an error.
template <typename Signature>
struct Checked;

template <typename... Arguments>
struct Checked<CUresult(Arguments...)> {
  const char* name;
  void* address;

  CUresult Unchecked(Arguments... arguments) const {
    return reinterpret_cast<CUresult (*)(Arguments...)>(address)(arguments...);
  }

  void operator()(Arguments... arguments) const {
    if (CUresult result = Unchecked(arguments...)) ThrowDriverError(name, result);
  }
};

#define JAX_MSA_DRIVER_FUNCTION(name) Checked<decltype(::name)> name{#name, Find(#name)}

class Driver {
 public:
  // Throws if there is no driver, or if it is too old to have the functions below.
  static const Driver& Get();

  // The newest CUDA version that the driver supports: 12040 for 12.4.
  const int version = CheckedVersion();

  JAX_MSA_DRIVER_FUNCTION(cuCtxGetCurrent);
  JAX_MSA_DRIVER_FUNCTION(cuFuncSetAttribute);
  JAX_MSA_DRIVER_FUNCTION(cuKernelGetFunction);
  JAX_MSA_DRIVER_FUNCTION(cuKernelGetParamInfo);
  JAX_MSA_DRIVER_FUNCTION(cuLaunchKernel);
  JAX_MSA_DRIVER_FUNCTION(cuLibraryEnumerateKernels);
  JAX_MSA_DRIVER_FUNCTION(cuLibraryLoadData);
  JAX_MSA_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  JAX_MSA_DRIVER_FUNCTION(cuThreadExchangeStreamCaptureMode);

 private:
  static int CheckedVersion();
  static void* Find(const char* name);

  friend void ThrowDriverError(const char* call, CUresult result);
};

// The message for a driver that supports one CUDA version where a later one is needed.
std::string DriverTooOld(int supported, int needed);

}  // namespace jax_msa
