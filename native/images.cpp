#include "images.h"

#include <algorithm>
#include <optional>
#include <type_traits>
#include <utility>

// A helper must be inlined into a VECTORISED function to be compiled for its instruction set.
#define INLINED [[gnu::always_inline]] inline

namespace batchline {
namespace {

constexpr int kMaxChannels = 4;
constexpr int64_t kPixelsWorthTheGil = 1 << 13;  // fewer take less time than handing it over

struct Job {
  const uint8_t* pixels;
  int64_t height, width, channels, down, right;
  bool flip;
  float mean[kMaxChannels], std[kMaxChannels];
};

// Dividing, where a multiplication would do, gives the very bits that NumPy and torch give.
template <class Out>
INLINED Out convert(uint8_t value, [[maybe_unused]] float mean, [[maybe_unused]] float std) {
  if constexpr (std::is_same_v<Out, float>) return (value / 255.0f - mean) / std;
  else return value;
}

// `count` pixels into one row of each plane.
template <class Out, int Channels>
INLINED void split(const Job job, const uint8_t* __restrict from, int64_t count,
                   Out* __restrict first, Out* __restrict second, Out* __restrict third,
                   Out* __restrict fourth) {
  for (int64_t x = 0; x < count; ++x) {
    const uint8_t* pixel = from + x * Channels;
    first[x] = convert<Out>(pixel[0], job.mean[0], job.std[0]);
    if constexpr (Channels > 1) second[x] = convert<Out>(pixel[1], job.mean[1], job.std[1]);
    if constexpr (Channels > 2) third[x] = convert<Out>(pixel[2], job.mean[2], job.std[2]);
    if constexpr (Channels > 3) fourth[x] = convert<Out>(pixel[3], job.mean[3], job.std[3]);
  }
}

template <class Out>
INLINED void reverse(Out* row, int64_t count) {
  Out* __restrict front = row;
  Out* __restrict back = row + count - 1;
  for (int64_t x = 0; x < count / 2; ++x) std::swap(front[x], back[-x]);
}

template <class Out, int Channels>
INLINED void write_planes(const Job& job, Out* out) {
  const int64_t width = job.width, plane = job.height * width;
  const int64_t start = std::max<int64_t>(job.right, 0), stop = std::min(width + job.right, width);
  for (int64_t y = 0; y < job.height; ++y) {
    const int64_t source_y = y - job.down;
    const bool covered = source_y >= 0 && source_y < job.height && start < stop;
    Out* to[kMaxChannels] = {};
    for (int c = 0; c < Channels; ++c) {
      Out* row = out + c * plane + y * width;
      const Out black = convert<Out>(0, job.mean[c], job.std[c]);
      std::fill(row, row + (covered ? start : width), black);
      if (!covered) continue;
      std::fill(row + stop, row + width, black);
      to[c] = row + start;
    }
    if (!covered) continue;
    const int64_t source_x = job.flip ? width - stop + job.right : start - job.right;
    const uint8_t* from = job.pixels + (source_y * width + source_x) * Channels;
    split<Out, Channels>(job, from, stop - start, to[0], to[1], to[2], to[3]);
    // Splitting backwards does not vectorise. Reversing does, and the row is still in the cache.
    for (int c = 0; job.flip && c < Channels; ++c) reverse(to[c], stop - start);
  }
}

template <class Out>
INLINED void write_any(const Job& job, Out* out) {
  if (job.channels == 1) write_planes<Out, 1>(job, out);
  else if (job.channels == 3) write_planes<Out, 3>(job, out);
  else write_planes<Out, 4>(job, out);
}

VECTORISED void write_floats(const Job& job, float* out) { write_any(job, out); }
VECTORISED void write_bytes(const Job& job, uint8_t* out) { write_any(job, out); }

bool is_plain(PyArrayObject* array, int type, int ndim) {
  return PyArray_TYPE(array) == type && PyArray_NDIM(array) == ndim && PyArray_ISCARRAY_RO(array);
}

void read_per_channel(nb::handle given, int64_t channels, float* values) {
  PyArrayObject* array = as_array(given);
  if (!is_plain(array, NPY_FLOAT32, 1) || PyArray_DIM(array, 0) != channels)
    throw nb::value_error("mean and std must hold one float32 for each channel");
  std::copy_n(data_of<float>(given), channels, values);
}

}  // namespace

void write_image(nb::handle pixels, nb::handle out, nb::handle mean, nb::handle std, bool flip,
                 int64_t down, int64_t right) {
  PyArrayObject *from = as_array(pixels), *to = as_array(out);
  if (!is_plain(from, NPY_UINT8, 3))
    throw nb::value_error("pixels must be contiguous uint8 of shape (height, width, channels)");
  const int64_t height = PyArray_DIM(from, 0), width = PyArray_DIM(from, 1);
  const int64_t channels = PyArray_DIM(from, 2);
  if (channels != 1 && channels != 3 && channels != 4)
    throw nb::value_error("pixels must have 1, 3 or 4 channels");
  const bool floats = is_plain(to, NPY_FLOAT32, 3);
  if (!(floats || is_plain(to, NPY_UINT8, 3)) || !PyArray_ISWRITEABLE(to) ||
      PyArray_DIM(to, 0) != channels || PyArray_DIM(to, 1) != height || PyArray_DIM(to, 2) != width)
    throw nb::value_error(
        "out must be writable, contiguous float32 or uint8 of shape (channels, height, width)");

  Job job{data_of<uint8_t>(pixels), height, width, channels, std::clamp(down, -height, height),
          std::clamp(right, -width, width), flip, {}, {}};
  read_per_channel(mean, channels, job.mean);
  read_per_channel(std, channels, job.std);
  void* target = PyArray_DATA(to);

  std::optional<nb::gil_scoped_release> released;
  if (height * width >= kPixelsWorthTheGil) released.emplace();
  if (floats) write_floats(job, static_cast<float*>(target));
  else write_bytes(job, static_cast<uint8_t*>(target));
}

}  // namespace batchline
