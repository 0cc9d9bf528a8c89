// Resizing 8-bit images, to the bytes that Pillow gives.
#pragma once

#include <nanobind/stl/array.h>

#include "arrays.h"

namespace batchline {

nb::object resize_pixels(nb::handle pixels, std::array<double, 4> box, std::array<int64_t, 2> size,
                         std::array<int64_t, 4> window, int resample, bool vertical_first,
                         bool portable);

}  // namespace batchline
