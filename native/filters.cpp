#include "filters.h"

#include <algorithm>
#include <cmath>

// The results are rounded, so the order of the floating-point operations here shows in the pixels.

namespace batchline {
namespace {

double triangle(double distance) { return std::max(1.0 - distance, 0.0); }

// Keys' cubic convolution kernel, with a = -1/2.
double cubic(double distance) {
  if (distance >= 2.0) return 0.0;
  if (distance >= 1.0) return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5;
  return (1.5 * distance - 2.5) * distance * distance + 1.0;
}

int32_t fixed_point(double weight) {
  return static_cast<int32_t>(weight * (1 << kWeightBits) + std::copysign(0.5, weight));
}

}  // namespace

Weights weights_of(const Axis& axis, Filter filter) {
  if (axis.is_copy()) return {static_cast<int64_t>(axis.start) + axis.first, axis.count, {}, {}};

  const bool is_cubic = filter == Filter::kBicubic;
  const double step = axis.extent / axis.size, widening = std::max(step, 1.0);
  const double reach = (is_cubic ? 2.0 : 1.0) * widening, narrowing = 1.0 / widening;
  std::vector<double> curve(static_cast<size_t>(2 * reach) + 2);
  Weights weights;
  weights.runs.reserve(axis.count);
  weights.values.reserve(axis.count * (curve.size() + 1));
  int64_t lowest = axis.length, highest = 0;
  for (int64_t output = axis.first; output < axis.first + axis.count; ++output) {
    const double centre = axis.start + (output + 0.5) * step;
    const auto from = std::clamp<int64_t>(centre - reach + 0.5, 0, axis.length - 1);
    const auto to = std::clamp<int64_t>(centre + reach + 0.5, from + 1, axis.length);
    double total = 0;
    for (int64_t input = from; input < to; ++input) {
      const double distance = std::abs((input - centre + 0.5) * narrowing);
      total += curve[input - from] = is_cubic ? cubic(distance) : triangle(distance);
    }
    weights.runs.push_back({from, to - from, static_cast<int64_t>(weights.values.size())});
    for (int64_t i = 0; i < to - from; ++i) weights.values.push_back(fixed_point(curve[i] / total));
    if ((to - from) % 2) weights.values.push_back(0);
    lowest = std::min(lowest, from);
    highest = std::max(highest, to);
  }
  weights.first = lowest;
  weights.count = highest - lowest;
  for (Weights::Run& run : weights.runs) run.first -= lowest;
  return weights;
}

std::vector<int64_t> nearest_inputs(const Axis& axis) {
  const double step = axis.extent / axis.size;
  // A running sum and not a product: where a centre falls on a border, its rounding errors decide.
  double centre = axis.start + step * 0.5;
  for (int64_t skipped = 0; skipped < axis.first; ++skipped) centre += step;
  std::vector<int64_t> inputs(axis.count);
  for (int64_t& input : inputs) {
    input = std::min<int64_t>(centre, axis.length - 1);
    centre += step;
  }
  return inputs;
}

}  // namespace batchline
