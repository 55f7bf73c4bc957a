#include "tensor_map.h"

#include "driver.h"

namespace jax_msa {
namespace {

using xla::ffi::DataType;

constexpr size_t kMaxRank = 5;

// Copies care only for an element's size; reducing stores also need its type.
CUtensorMapDataType ElementType(DataType type) {
  if (type == DataType::BF16) return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  if (type == DataType::F16) return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  if (xla::ffi::ByteWidth(type) == 2) return CU_TENSOR_MAP_DATA_TYPE_UINT16;
  if (xla::ffi::ByteWidth(type) == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  throw std::invalid_argument("a tensor map needs elements of 1 or 2 bytes");
}

}  // namespace

CUtensorMap EncodeTensorMap(xla::ffi::AnyBuffer buffer, Extents shape, Extents box, bool wide) {
  const size_t rank = shape.size();
  if (rank > kMaxRank) throw std::invalid_argument("a tensor map has at most 5 axes");

  // The driver counts axes from the innermost, and `strides[i]` is the bytes of axis `i + 1`.
  cuuint64_t sizes[kMaxRank] = {}, strides[kMaxRank] = {};
  cuuint32_t box_sizes[kMaxRank] = {}, steps[kMaxRank] = {1, 1, 1, 1, 1};
  cuuint64_t bytes = xla::ffi::ByteWidth(buffer.element_type());
  for (size_t axis = 0; axis < rank; ++axis) {
    sizes[axis] = shape[rank - 1 - axis];
    box_sizes[axis] = box[rank - 1 - axis];
    bytes *= sizes[axis];
    strides[axis] = bytes;
  }

  CUtensorMap map;
  Driver::Get().cuTensorMapEncodeTiled(
      &map, ElementType(buffer.element_type()), rank, buffer.untyped_data(), sizes, strides,
      box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      wide ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

}  // namespace jax_msa
