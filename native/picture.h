// An image as the pixel kernels see it: bytes at any strides.
#pragma once

#include "arrays.h"

namespace batchline {

constexpr int64_t kBytesWorthTheGil = 1 << 15;  // fewer take less time than handing it over

struct Picture {
  const uint8_t* data;
  int64_t height, width, channels;
  int64_t row_step, pixel_step, channel_step;

  // The last three axes of a uint8 array that has `ndim` of them.
  static Picture of(nb::handle object, int ndim = 3) {
    PyArrayObject* array = as_array(object);
    if (PyArray_TYPE(array) != NPY_UINT8 || PyArray_NDIM(array) != ndim)
      throw nb::value_error("a picture must be uint8 of shape (height, width, channels)");
    const npy_intp* shape = PyArray_DIMS(array) + ndim - 3;
    const npy_intp* steps = PyArray_STRIDES(array) + ndim - 3;
    return {data_of<uint8_t>(object), shape[0], shape[1], shape[2], steps[0], steps[1], steps[2]};
  }

  const uint8_t* at(int64_t y, int64_t x, int64_t channel = 0) const {
    return data + y * row_step + x * pixel_step + channel * channel_step;
  }

  Picture part(int64_t top, int64_t left, int64_t rows, int64_t columns) const {
    return {at(top, left), rows, columns, channels, row_step, pixel_step, channel_step};
  }

  int64_t row_bytes() const { return width * channels; }

  // Whether each row is one run of bytes.
  bool is_packed() const { return pixel_step == channels && (channels == 1 || channel_step == 1); }
};

}  // namespace batchline
