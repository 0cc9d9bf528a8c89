// Which input pixels make each output pixel along one axis, with the numbers that Pillow uses.
#pragma once

#include <cstdint>
#include <vector>

namespace batchline {

enum class Filter { kNearest = 0, kBilinear = 2, kBicubic = 3 };

constexpr int kWeightBits = 22;

// `extent` input pixels from `start` on are stretched to `size`, of which `count` are wanted,
// from `first` on. A filter reaches beyond the extent, up to the `length` of the input.
struct Axis {
  int64_t length;
  double start, extent;
  int64_t size, first, count;

  // Whether the output is a plain run of input pixels.
  bool is_copy() const { return extent == size && start == static_cast<int64_t>(start); }
};

// Each output is a weighted sum of a run of inputs. All runs lie in `count` inputs from `first` on.
struct Weights {
  struct Run {
    int64_t first;  // counted from `Weights::first`
    int64_t count;
    int64_t offset;  // into `values`, where a run of odd length is followed by a zero
  };
  int64_t first = 0, count = 0;
  std::vector<Run> runs;
  std::vector<int32_t> values;  // in units of 2^-kWeightBits
};

// For a copy, there are only `first` and `count`, and no runs.
Weights weights_of(const Axis& axis, Filter filter);

std::vector<int64_t> nearest_inputs(const Axis& axis);

}  // namespace batchline
