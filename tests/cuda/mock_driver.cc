// A stand-in for libcuda.so.1 that keeps the real driver's rules, and runs one kernel on the host:
//
//   kernel(TensorMap map, const float* in, float* out, int count, float scale)
//     out[i] = scale * in[i] + (the first byte that `map` views), for i < count
//
// It offers no call that waits, allocates or queries a stream. Calls are logged as JSON lines.

#include <cstdint>
#include <cstring>
#include <mutex>
#include <sstream>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace {

enum { kOk = 0, kInvalidValue = 1, kInvalidContext = 201, kInvalidHandle = 400, kCapturing = 900 };
enum { kMaxDynamicShared = 8, kRelaxed = 2 };
constexpr size_t kParameterSizes[] = {128, 8, 8, 4, 4};

struct Function {
  intptr_t context;
  unsigned shared_bytes = 48 * 1024;
};

thread_local intptr_t current_context = 0;  // the device's ordinal plus one, as is its stream
thread_local int capture_mode = 0;
thread_local bool executing = false;
std::mutex log_mutex;
std::string log_text;

template <typename Number>
std::string List(const Number* numbers, size_t count) {
  std::string text = "[";
  for (size_t i = 0; i < count; ++i) text += (i ? "," : "") + std::to_string(numbers[i]);
  return text + "]";
}

template <typename... Fields>
void Log(const char* call, Fields... fields) {
  std::ostringstream line;
  line << "[\"" << call << "\"";
  ((line << "," << fields), ...);
  std::lock_guard lock(log_mutex);
  log_text += line.str() + "]\n";
}

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* arguments) {
  arguments->stream = reinterpret_cast<void*>(current_context);
  return nullptr;
}

}  // namespace

extern "C" {

// Set by the tests.
int mock_version = 13000;
int mock_capturing = 0;
char mock_failing_call[64];
int mock_prepares = 1;
XLA_FFI_Handler *mock_prepare_handler, *mock_execute_handler;

#define FAIL_IF_ASKED() \
  if (std::strcmp(mock_failing_call, __func__) == 0) return kInvalidValue

const char* MockLog() { return log_text.c_str(); }

// A handler for XLA's CPU backend that does as the GPU's does: it gives the launcher a context and
// a stream, and runs its prepare stage before its execute stage.
XLA_FFI_Error* MockLaunch(XLA_FFI_CallFrame* frame) {
  if (frame->ctx) {
    XLA_FFI_DeviceOrdinal_Get_Args device{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                          frame->ctx, 0};
    if (XLA_FFI_Error* error = frame->api->XLA_FFI_DeviceOrdinal_Get(&device)) return error;
    current_context = device.device_ordinal + 1;
  }
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = GetStream;
  XLA_FFI_CallFrame with_stream = *frame;
  with_stream.api = &api;
  if (frame->ctx && mock_prepares) {
    XLA_FFI_CallFrame preparing = *frame;
    preparing.stage = XLA_FFI_ExecutionStage_PREPARE;
    if (XLA_FFI_Error* error = mock_prepare_handler(&preparing)) return error;
  }
  executing = true;
  XLA_FFI_Error* error = mock_execute_handler(&with_stream);
  executing = false;
  return error;
}

int cuDriverGetVersion(int* version) {
  *version = mock_version;
  return kOk;
}

int cuGetErrorName(int error, const char** name) {
  *name = error == kInvalidValue ? "CUDA_ERROR_INVALID_VALUE" : nullptr;
  return *name ? kOk : kInvalidValue;
}

int cuCtxGetCurrent(intptr_t* context) {
  FAIL_IF_ASKED();
  *context = current_context;
  return kOk;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  FAIL_IF_ASKED();
  std::swap(*mode, capture_mode);
  return kOk;
}

int cuLibraryLoadData(const void** library, const void* image, void*, void*, unsigned, void*, void*,
                      unsigned) {
  FAIL_IF_ASKED();
  if (mock_capturing && capture_mode != kRelaxed) return kCapturing;
  if (std::memcmp(image, "\177ELF", 4) != 0) return kInvalidValue;
  Log(__func__, current_context);
  if (executing) Log("loaded in mid-program");
  *library = image;
  return kOk;
}

int cuLibraryEnumerateKernels(void** kernels, unsigned, void* library) {
  FAIL_IF_ASKED();
  kernels[0] = library;
  return kOk;
}

int cuKernelGetFunction(Function** function, void*) {
  FAIL_IF_ASKED();
  if (!current_context) return kInvalidContext;
  if (executing) Log("loaded in mid-program");
  *function = new Function{current_context};
  return kOk;
}

int cuKernelGetParamInfo(void*, size_t index, size_t*, size_t* size) {
  FAIL_IF_ASKED();
  if (index >= std::size(kParameterSizes)) return kInvalidValue;
  *size = kParameterSizes[index];
  return kOk;
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  FAIL_IF_ASKED();
  if (attribute != kMaxDynamicShared || value > 227 * 1024) return kInvalidValue;
  function->shared_bytes = value;
  return kOk;
}

int cuTensorMapEncodeTiled(void** map, int type, uint32_t rank, void* address,
                           const uint64_t* sizes, const uint64_t* strides, const uint32_t* box,
                           const uint32_t* steps, int interleave, int swizzle, int promotion,
                           int fill) {
  FAIL_IF_ASKED();
  if (reinterpret_cast<uintptr_t>(map) % 64 != 0) return kInvalidValue;
  Log(__func__, type, List(sizes, rank), List(strides, rank - 1), List(box, rank),
      List(steps, rank), interleave, swizzle, promotion, fill);
  map[15] = address;  // the last word, to show that all 128 bytes reach the kernel
  return kOk;
}

int cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   intptr_t stream, void** parameters, void**) {
  FAIL_IF_ASKED();
  if (function->context != stream) return kInvalidHandle;
  if (shared_bytes > function->shared_bytes || capture_mode == kRelaxed) return kInvalidValue;
  unsigned grid[] = {grid_x, grid_y, grid_z}, block[] = {block_x, block_y, block_z};
  Log(__func__, stream, List(grid, 3), List(block, 3), shared_bytes);

  uint8_t first_byte = *static_cast<uint8_t**>(parameters[0])[15];
  float *in = *static_cast<float**>(parameters[1]), *out = *static_cast<float**>(parameters[2]);
  for (int i = 0; i < *static_cast<int*>(parameters[3]); ++i) {
    out[i] = *static_cast<float*>(parameters[4]) * in[i] + first_byte;
  }
  return kOk;
}

}  // extern "C"
