// C entry points for the CUB baselines. cub.py builds this file and calls it.
// Each function enqueues work on the default stream, and returns a cudaError_t.
#include <cstdint>
#include <cub/device/device_histogram.cuh>
#include <cub/device/device_run_length_encode.cuh>
#include <cub/device/device_select.cuh>
#include <thrust/iterator/counting_iterator.h>

namespace {

void* temp_storage = nullptr;
size_t temp_capacity = 0;

// Calls `algorithm(storage, bytes)` to query its temporary size, and again to run it. The storage
// persists, so that only the warm-up call allocates.
template <typename Algorithm>
int run_algorithm(Algorithm algorithm) {
  size_t bytes = 0;
  if (cudaError_t error = algorithm(nullptr, bytes)) return error;
  if (bytes > temp_capacity) {
    cudaFree(temp_storage);
    temp_storage = nullptr, temp_capacity = 0;
    if (cudaError_t error = cudaMalloc(&temp_storage, bytes)) return error;
    temp_capacity = bytes;
  }
  return algorithm(temp_storage, bytes);
}

}  // namespace

#define RUN_CUB(function, ...) \
  run_algorithm([&](void* storage, size_t& bytes) { return function(storage, bytes, __VA_ARGS__); })

#define DEFINE_HISTOGRAM_EVEN(dtype, Sample, Level)                                           \
  int histogram_even_##dtype(const Sample* x, int* counts, int bin_count, double low,         \
                             double high, int n) {                                            \
    return RUN_CUB(cub::DeviceHistogram::HistogramEven, x, counts, bin_count + 1, Level(low), \
                   Level(high), n);                                                           \
  }

extern "C" {

DEFINE_HISTOGRAM_EVEN(uint8, uint8_t, int)
DEFINE_HISTOGRAM_EVEN(int32, int, int)
DEFINE_HISTOGRAM_EVEN(float32, float, float)

int histogram_range_float32(const float* x, int* counts, int bin_count, const float* edges, int n) {
  return RUN_CUB(cub::DeviceHistogram::HistogramRange, x, counts, bin_count + 1, edges, n);
}

int run_length_encode_int32(const int* x, int* values, int* counts, int* run_count, int n) {
  return RUN_CUB(cub::DeviceRunLengthEncode::Encode, x, values, counts, run_count, n);
}

int select_indices_bool(const bool* mask, int* indices, int* selected_count, int n) {
  return RUN_CUB(cub::DeviceSelect::Flagged, thrust::counting_iterator<int>(0), mask, indices,
                 selected_count, n);
}

int select_values_float32(const float* x, const bool* mask, float* values, int* selected_count,
                          int n) {
  return RUN_CUB(cub::DeviceSelect::Flagged, x, mask, values, selected_count, n);
}
}
