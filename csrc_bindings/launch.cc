// The XLA FFI handlers that load and launch any cubin. jax_msa/cuda/runtime/ffi.py writes their
// attributes, which exported programs store, so their names and meanings must not change.
//
// A launch never waits for the device, allocates on it or queries the stream, so XLA may capture it
// into a CUDA graph. Tensor maps are passed by value, and are captured with the launch.

#include <cstdio>
#include <cstring>
#include <vector>

#include "driver.h"
#include "module_cache.h"
#include "tensor_map.h"
#include "xla/ffi/api/ffi.h"

namespace jax_msa {
namespace {

namespace ffi = xla::ffi;
using Words = ffi::Span<const int64_t>;

// A parameter is encoded as its kind, followed by:
enum Kind : int64_t {
  kScalar = 0,         // its 32 bits
  kPointer = 1,        // a buffer's index
  kTensorMap = 2,      // a buffer's index, the rank, the shape and the box
  kWideTensorMap = 3,  // the same, with an L2 promotion of 256 bytes in place of 128
};

// One argument of a kernel.
struct Argument {
  template <typename Value>
  explicit Argument(const Value& value) : size(sizeof value) {
    std::memcpy(bytes, &value, sizeof value);
  }

  alignas(CUtensorMap) char bytes[sizeof(CUtensorMap)];
  size_t size;
};

std::vector<Argument> DecodeArguments(Words words, ffi::RemainingArgs operands,
                                      ffi::RemainingRets results) {
  size_t cursor = 0;
  auto take = [&](size_t count) {
    if (count > words.size() - cursor) throw std::invalid_argument("the parameters are cut short");
    cursor += count;
    return Words(words.begin() + cursor - count, count);
  };
  auto take_buffer = [&] {
    size_t index = take(1)[0];
    if (index < operands.size()) return *operands.get<ffi::AnyBuffer>(index);
    if (auto result = results.get<ffi::AnyBuffer>(index - operands.size())) return **result;
    throw std::invalid_argument("there is no buffer " + std::to_string(index));
  };

  std::vector<Argument> arguments;
  while (cursor < words.size()) {
    switch (int64_t kind = take(1)[0]) {
      case kScalar:
        arguments.emplace_back(static_cast<int32_t>(take(1)[0]));
        break;
      case kPointer:
        arguments.emplace_back(take_buffer().untyped_data());
        break;
      case kTensorMap:
      case kWideTensorMap: {
        ffi::AnyBuffer buffer = take_buffer();
        size_t rank = take(1)[0];
        Words shape = take(rank), box = take(rank);
        arguments.emplace_back(EncodeTensorMap(buffer, shape, box, kind == kWideTensorMap));
        break;
      }
      default:
        throw std::invalid_argument("a parameter is of an unknown kind");
    }
  }
  return arguments;
}

// The list that cuLaunchKernel takes, once the driver has confirmed each argument's size.
std::vector<void*> Addresses(std::vector<Argument>& arguments, const Kernel& kernel) {
  std::vector<void*> addresses;
  for (Argument& argument : arguments) {
    size_t index = addresses.size(), size = kernel.ParameterSize(index);
    if (size != argument.size) {
      throw std::invalid_argument("parameter " + std::to_string(index) + " takes " +
                                  std::to_string(size) + " bytes, and was given " +
                                  std::to_string(argument.size));
    }
    addresses.push_back(argument.bytes);
  }
  return addresses;
}

ffi::Error Failure(std::string_view kernel_name, const std::exception& error) {
  return ffi::Error::Internal("jax_msa kernel " + std::string(kernel_name) + ": " + error.what());
}

// XLA prepares every call of a program before it runs any. Loading any later could deadlock: it
// waits for the device under a lock of the driver's, and the device may be in a collective that
// waits for another thread's launch.
ffi::Error Prepare(ffi::RemainingArgs, ffi::RemainingRets, std::string_view kernel_name,
                   std::string_view cubin, int64_t fingerprint, int32_t cuda_version, Words, Words,
                   int32_t, int32_t shared_bytes) try {
  Kernel::Get(fingerprint).Prepare({cubin, cuda_version}, shared_bytes);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return Failure(kernel_name, error);
}

ffi::Error Launch(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view kernel_name, std::string_view cubin, int64_t fingerprint,
                  int32_t cuda_version, Words parameters, Words grid, int32_t threads,
                  int32_t shared_bytes) try {
  if (grid.size() != 3) throw std::invalid_argument("the grid needs three sizes");
  if (grid[0] == 0 || grid[1] == 0 || grid[2] == 0) return ffi::Error::Success();

  Kernel& kernel = Kernel::Get(fingerprint);
  if (kernel.Prepare({cubin, cuda_version}, shared_bytes)) {
    std::fprintf(stderr,
                 "jax_msa: XLA did not prepare the kernel %s, so it was loaded in mid-program, "
                 "which can deadlock with a collective.\n",
                 std::string(kernel_name).c_str());
  }
  std::vector<Argument> arguments = DecodeArguments(parameters, operands, results);
  Driver::Get().cuLaunchKernel(kernel.function(), grid[0], grid[1], grid[2], threads, 1, 1,
                               shared_bytes, stream, Addresses(arguments, kernel).data(), nullptr);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return Failure(kernel_name, error);
}

// What both stages are given.
template <typename Binding>
auto WithCall(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("kernel_name")
      .template Attr<std::string_view>("cubin")
      .template Attr<int64_t>("fingerprint")
      .template Attr<int32_t>("cuda_version")
      .template Attr<Words>("parameters")
      .template Attr<Words>("grid")
      .template Attr<int32_t>("threads")
      .template Attr<int32_t>("shared_bytes");
}

}  // namespace

// The library's only exported symbols.
extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* JaxMsaPrepare(XLA_FFI_CallFrame*);
extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* JaxMsaLaunch(XLA_FFI_CallFrame*);
// The highest `Kind` that this build decodes. Python checks it, to detect a stale build.
extern "C" [[gnu::visibility("default")]] int JaxMsaLastKind() { return kWideTensorMap; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxMsaPrepare, Prepare,
                              WithCall(ffi::Ffi::Bind<ffi::ExecutionStage::kPrepare>()),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxMsaLaunch, Launch,
                              WithCall(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>()),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_msa
