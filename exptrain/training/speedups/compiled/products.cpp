// Matrix products for operands that fit in a core's cache. A BLAS spends much of such a product on choosing a
// kernel and on packing; this reads the operands where they lie. products.py decides which products come here.

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <cstring>

#include "vectors.h"

namespace {

constexpr int64_t kDepth = 128;  // So many rows of a panel of `b` stay in the first-level cache.

template <typename T>
struct Matrix {
  T* data;
  int64_t rows, columns, row_stride, column_stride;

  T* at(int64_t row, int64_t column) const { return data + row * row_stride + column * column_stride; }
  Matrix part(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {at(row, column), std::min(height, rows - row), std::min(width, columns - column), row_stride, column_stride};
  }
};

// c = a b, or c += a b, where `b` is at most `Vectors` wide. The sums of several rows of `c` stay in registers.
template <typename T, int Vectors>
void panel(Matrix<T> a, Matrix<T> b, Matrix<T> c, bool adds) {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T)), may_alias));
  constexpr int kWidth = Vectors * kVectorBytes / sizeof(T), kRows = 2 * Vectors > kMostVectors ? 6 : 8;
  const bool is_full = b.columns == kWidth;
  alignas(64) T padded[kDepth][kWidth];
  if (!is_full || b.row_stride != kWidth) {
    for (int64_t k = 0; k < b.rows; ++k)
      for (int n = 0; n < kWidth; ++n) padded[k][n] = n < b.columns ? b.data[k * b.row_stride + n] : 0;
    b.data = padded[0];
  }
  for (int64_t top = 0; top < a.rows; top += kRows) {
    const T* rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = a.at(std::min(top + r, a.rows - 1), 0);
    for (int r = 0; r < kRows; ++r) __builtin_prefetch(c.at(top + r, 0), 1);  // Another core may have read it last.
    Vector sums[kRows][Vectors] = {};
    for (int64_t k = 0; k < b.rows; ++k) {
      const Vector* row_of_b = reinterpret_cast<const Vector*>(b.data + k * kWidth);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[r][v] += rows[r][k * a.column_stride] * row_of_b[v];
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      if (top + r >= a.rows) break;
      T *out = c.at(top + r, 0), spare[kWidth];
      Vector* into = reinterpret_cast<Vector*>(is_full ? out : spare);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) into[v] = adds && is_full ? into[v] + sums[r][v] : sums[r][v];
      if (!is_full)
        for (int n = 0; n < kWidth; ++n)
          if (n < c.columns) out[n] = adds ? out[n] + spare[n] : spare[n];
    }
  }
}

template <typename T>
void multiply(Matrix<T> a, Matrix<T> b, Matrix<T> c) {
  constexpr int64_t kLanes = kVectorBytes / sizeof(T), kWidth = kMostVectors * kLanes;
  for (int64_t k = 0; k < b.rows; k += kDepth)
    for (int64_t n = 0; n < b.columns; n += kWidth) {
      const int64_t left = b.columns - n;
      auto narrowest = left <= kLanes ? panel<T, 1> : left <= 2 * kLanes ? panel<T, 2> : panel<T, kMostVectors>;
      narrowest(a.part(0, k, a.rows, kDepth), b.part(k, n, kDepth, kWidth), c.part(0, n, c.rows, kWidth), k > 0);
    }
}

struct Stack {
  void* data;
  int64_t *sizes, *strides;

  explicit Stack(AtenTensorHandle tensor) {
    aoti_torch_get_data_ptr(tensor, &data);
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &strides);
  }
  template <typename T>
  Matrix<T> matrix(int64_t index) const {
    return {static_cast<T*>(data) + index * strides[0], sizes[1], sizes[2], strides[1], strides[2]};
  }
};

}  // namespace

// As torch.bmm, in fp32 or fp64. Each row of `right` and of `result` must be contiguous.
extern "C" AOTITorchError aoti_torch_cpu_small_product_into(AtenTensorHandle left, AtenTensorHandle right, AtenTensorHandle result, void*) {
  const Stack a(left), b(right), c(result);
  int32_t dtype;
  aoti_torch_get_dtype(left, &dtype);
  if (b.sizes[2] > 1 && (b.strides[2] != 1 || c.strides[2] != 1)) return AOTI_TORCH_FAILURE;
  for (int64_t i = 0; i < a.sizes[0]; ++i)
    if (dtype == aoti_torch_dtype_float32())
      multiply(a.matrix<float>(i), b.matrix<float>(i), c.matrix<float>(i));
    else
      multiply(a.matrix<double>(i), b.matrix<double>(i), c.matrix<double>(i));
  return AOTI_TORCH_SUCCESS;
}

extern "C" AOTITorchError aoti_torch_cpu_small_product(AtenTensorHandle left, AtenTensorHandle right, AtenTensorHandle* result) {
  const Stack a(left), b(right);
  const int64_t sizes[] = {a.sizes[0], a.sizes[1], b.sizes[2]}, strides[] = {sizes[1] * sizes[2], sizes[2], 1};
  int32_t dtype;
  aoti_torch_get_dtype(left, &dtype);
  if (auto error = aoti_torch_empty_strided(3, sizes, strides, dtype, aoti_torch_device_type_cpu(), 0, result)) return error;
  return aoti_torch_cpu_small_product_into(left, right, *result, nullptr);
}
