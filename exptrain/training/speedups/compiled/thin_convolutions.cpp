// Convolutions with few channels. oneDNN fills its vectors with channels, and so leaves most lanes empty; this fills
// them with samples. Images are [height, width, channels, samples] and weights [filters, height, width, channels].
// All are contiguous, and the samples fill whole vectors: thin_convolutions.py sees to that.

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <array>

#include "vectors.h"

namespace {

constexpr int kFilters = 6;  // So many are summed at a time.
using Sizes = std::array<int64_t, 4>;

struct Block {
  void* data;
  Sizes sizes;
  bool is_double;

  explicit Block(AtenTensorHandle tensor) {
    int64_t* given;
    int32_t dtype;
    aoti_torch_get_data_ptr(tensor, &data);
    aoti_torch_get_sizes(tensor, &given);
    aoti_torch_get_dtype(tensor, &dtype);
    std::copy_n(given, 4, sizes.begin());
    is_double = dtype == aoti_torch_dtype_float64();
  }
  template <typename T>
  T* at(int64_t i, int64_t j, int64_t k, int64_t l) const {
    return static_cast<T*>(data) + ((i * sizes[1] + j) * sizes[2] + k) * sizes[3] + l;
  }
};

AOTITorchError allocate(Sizes sizes, bool is_double, AtenTensorHandle* result) {
  const Sizes strides = {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1};
  const int32_t dtype = is_double ? aoti_torch_dtype_float64() : aoti_torch_dtype_float32();
  return aoti_torch_empty_strided(4, sizes.data(), strides.data(), dtype, aoti_torch_device_type_cpu(), 0, result);
}

// For so many `Vectors` of samples, from the `first` on. The padding is skipped, not multiplied.
template <typename T, int Vectors>
void convolve_some(const Block& images, const Block& weight, const Block& output, int64_t above, int64_t before, int64_t first) {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T)), may_alias));
  const auto [height, width, channels, samples] = images.sizes;
  const int64_t filters = weight.sizes[0];
  for (int64_t y = 0; y < output.sizes[0]; ++y)
    for (int64_t x = 0; x < output.sizes[1]; ++x) {
      const int64_t top = std::max<int64_t>(above - y, 0), bottom = std::min(weight.sizes[1], height + above - y);
      const int64_t left = std::max<int64_t>(before - x, 0), right = std::min(weight.sizes[2], width + before - x);
      for (int64_t filter = 0; filter < filters; filter += kFilters) {
        Vector sums[kFilters][Vectors] = {};
        for (int64_t row = top; row < bottom; ++row) {
          const T *pixels = images.at<T>(y + row - above, x + left - before, 0, first), *taps[kFilters];
          for (int f = 0; f < kFilters; ++f) taps[f] = weight.at<T>(std::min(filter + f, filters - 1), row, left, 0);
          for (int64_t k = 0; k < (right - left) * channels; ++k, pixels += samples)
#pragma GCC unroll 6
            for (int f = 0; f < kFilters; ++f)
#pragma GCC unroll 4
              for (int v = 0; v < Vectors; ++v) sums[f][v] += taps[f][k] * reinterpret_cast<const Vector*>(pixels)[v];
        }
#pragma GCC unroll 6
        for (int f = 0; f < kFilters; ++f)
#pragma GCC unroll 4
          for (int v = 0; v < Vectors; ++v)
            if (filter + f < filters) reinterpret_cast<Vector*>(output.at<T>(y, x, filter + f, first))[v] = sums[f][v];
      }
    }
}

template <typename T>
void convolve(const Block& images, const Block& weight, const Block& output, int64_t above, int64_t before) {
  constexpr int64_t kLanes = kVectorBytes / sizeof(T);
  for (int64_t first = 0, vectors; (vectors = (images.sizes[3] - first) / kLanes);) {
    vectors = vectors >= kMostVectors ? kMostVectors : std::min<int64_t>(vectors, 2);
    auto widest = vectors == 1 ? convolve_some<T, 1> : vectors == 2 ? convolve_some<T, 2> : convolve_some<T, kMostVectors>;
    widest(images, weight, output, above, before, first);
    first += vectors * kLanes;
  }
}

// Each lane sums the products of its own samples, and the lanes are added up at the end.
template <typename T>
void weight_gradient(const Block& images, const Block& gradient, const Block& result) {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T)), may_alias));
  constexpr int kLanes = kVectorBytes / sizeof(T), kTaps = kMostVectors;
  const auto [height, width, filters, samples] = gradient.sizes;
  const int64_t taps_a_row = result.sizes[2] * result.sizes[3], taps = result.sizes[1] * taps_a_row;
  for (int64_t filter = 0; filter < filters; filter += kFilters)
    for (int64_t tap = 0; tap < taps; tap += kTaps) {
      int64_t of_filter[kFilters], of_tap[kTaps];
      for (int f = 0; f < kFilters; ++f) of_filter[f] = std::min(filter + f, filters - 1) * samples;
      for (int t = 0; t < kTaps; ++t) {
        const int64_t own = std::min(tap + t, taps - 1);
        of_tap[t] = images.at<T>(own / taps_a_row, 0, own % taps_a_row, 0) - images.at<T>(0, 0, 0, 0);
      }
      Vector sums[kFilters][kTaps] = {};
      for (int64_t y = 0; y < height; ++y)
        for (int64_t x = 0; x < width; ++x) {
          const T *slopes = gradient.at<T>(y, x, 0, 0), *pixels = images.at<T>(y, x, 0, 0);
          for (int64_t n = 0; n < samples; n += kLanes)
#pragma GCC unroll 6
            for (int f = 0; f < kFilters; ++f)
#pragma GCC unroll 4
              for (int t = 0; t < kTaps; ++t)
                sums[f][t] += *reinterpret_cast<const Vector*>(slopes + of_filter[f] + n) *
                              *reinterpret_cast<const Vector*>(pixels + of_tap[t] + n);
        }
#pragma GCC unroll 6
      for (int f = 0; f < kFilters; ++f)
#pragma GCC unroll 4
        for (int t = 0; t < kTaps; ++t) {
          const Vector lanes = sums[f][t];
          T sum = 0;
          for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
          if (filter + f < filters && tap + t < taps) *result.at<T>(filter + f, 0, 0, tap + t) = sum;
        }
    }
}

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_thin_convolution(AtenTensorHandle images, AtenTensorHandle weight, int64_t above, int64_t before, AtenTensorHandle* result) {
  const Block in(images), taps(weight);
  const Sizes sizes = {in.sizes[0] + 2 * above - taps.sizes[1] + 1, in.sizes[1] + 2 * before - taps.sizes[2] + 1, taps.sizes[0], in.sizes[3]};
  if (auto error = allocate(sizes, in.is_double, result)) return error;
  (in.is_double ? convolve<double> : convolve<float>)(in, taps, Block(*result), above, before);
  return AOTI_TORCH_SUCCESS;
}

// The `images` have their padding.
extern "C" AOTITorchError aoti_torch_cpu_thin_weight_gradient(AtenTensorHandle images, AtenTensorHandle gradient, AtenTensorHandle* result) {
  const Block in(images), slopes(gradient);
  const Sizes sizes = {slopes.sizes[2], in.sizes[0] - slopes.sizes[0] + 1, in.sizes[1] - slopes.sizes[1] + 1, in.sizes[2]};
  if (auto error = allocate(sizes, in.is_double, result)) return error;
  (in.is_double ? weight_gradient<double> : weight_gradient<float>)(in, slopes, Block(*result));
  return AOTI_TORCH_SUCCESS;
}
