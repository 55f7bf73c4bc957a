// Loads each cubin once for each device, and keeps it for the life of the process.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

namespace jax_msa {

struct Cubin {
  std::string_view image;
  int cuda_version;  // of the compiler that made it: 12090 for 12.9
};

// The one kernel of a cubin, in one context.
class Kernel {
 public:
  // The kernel for the calling thread's context, which XLA has set to that of the call's device.
  // `fingerprint` is a hash of the cubin, taken when the program was traced.
  static Kernel& Get(int64_t fingerprint);

  // Loads the kernel, and lets it use `shared_bytes`. Returns whether there was anything to do.
  bool Prepare(const Cubin& cubin, int shared_bytes);

  CUfunction function() const { return function_; }
  size_t ParameterSize(size_t index) const;

 private:
  void Load(const Cubin& cubin);

  std::mutex mutex_;
  std::string image_;
  CUkernel kernel_ = nullptr;
  CUfunction function_ = nullptr;
  int shared_bytes_ = 0;  // the most dynamic shared memory that a launch may ask for
};

}  // namespace jax_msa
