// Descriptors for the tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace jax_msa {

using Extents = xla::ffi::Span<const int64_t>;

// Views `buffer` as a dense row-major array of `shape`, to be copied in boxes of `box`, both
// outermost first. Boxes are swizzled by 128 bytes, and read zeros out of bounds. The L2 promotion
// is 256 bytes if `wide`, and otherwise 128.
CUtensorMap EncodeTensorMap(xla::ffi::AnyBuffer buffer, Extents shape, Extents box, bool wide);

}  // namespace jax_msa
