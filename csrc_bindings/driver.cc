#include "driver.h"

#include <dlfcn.h>

namespace jax_msa {
namespace {

constexpr int kOldestVersion = 12040;  // the first with cuKernelGetParamInfo

void* OpenLibrary() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error(std::string("cannot open the NVIDIA driver: ") + dlerror());
  return library;
}

std::string VersionText(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

const Driver& Driver::Get() {
  static const Driver driver;
  return driver;
}

int Driver::CheckedVersion() {
  JAX_MSA_DRIVER_FUNCTION(cuDriverGetVersion);
  int version = 0;
  cuDriverGetVersion(&version);
  if (version < kOldestVersion) throw std::runtime_error(DriverTooOld(version, kOldestVersion));
  return version;
}

void* Driver::Find(const char* name) {
  static void* const library = OpenLibrary();
  void* address = dlsym(library, name);
  if (!address) throw std::runtime_error(std::string("the NVIDIA driver has no ") + name);
  return address;
}

void ThrowDriverError(const char* call, CUresult result) {
  auto get_name = reinterpret_cast<decltype(&cuGetErrorName)>(Driver::Find("cuGetErrorName"));
  const char* name = nullptr;
  if (get_name(result, &name) != CUDA_SUCCESS) name = "an unknown error";
  throw std::runtime_error(std::string(call) + " failed with " + name + " (" +
                           std::to_string(result) + ")");
}

std::string DriverTooOld(int supported, int needed) {
  return "the NVIDIA driver is too old: it supports CUDA " + VersionText(supported) +
         ", and the kernels need " + VersionText(needed) +
         ". Update the driver, or pass implementation=\"xla\"";
}

}  // namespace jax_msa
