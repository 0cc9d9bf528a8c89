#include "resize.h"

#include <cstring>
#include <memory>
#include <optional>

#include "filters.h"
#include "passes.h"
#include "picture.h"

namespace batchline {
namespace {

constexpr int64_t kStrip = 32;  // rows that the horizontal pass takes at once
constexpr int64_t kLongestSide = INT32_MAX;

// Uninitialised lines, each right after the last.
class Buffer {
 public:
  Buffer(int64_t lines, int64_t bytes) : data_(new uint8_t[lines * bytes]), bytes_(bytes) {}
  Output lines() const { return {data_.get(), bytes_}; }

 private:
  std::unique_ptr<uint8_t[]> data_;
  int64_t bytes_;
};

// One packed row, from the pixels that lie `offset(x)` bytes after `row`.
template <class Offset>
void pick(const Picture& picture, const uint8_t* __restrict row, int64_t count, Offset offset,
          uint8_t* __restrict to) {
  const int64_t step = picture.channel_step;
  if (picture.channels == 1) {
    for (int64_t x = 0; x < count; ++x) to[x] = row[offset(x)];
    return;
  }
  for (int64_t x = 0; x < count; ++x)
    for (int64_t c = 0; c < 3; ++c) to[3 * x + c] = row[offset(x) + c * step];
}

void pack(const Picture& picture, Output out) {
  const auto offset = [step = picture.pixel_step](int64_t x) { return x * step; };
  for (int64_t y = 0; y < picture.height; ++y) {
    if (picture.is_packed()) std::memcpy(out[y], picture.at(y, 0), picture.row_bytes());
    else pick(picture, picture.at(y, 0), picture.width, offset, out[y]);
  }
}

void resize_nearest(const Picture& picture, const Axis& down, const Axis& across, Output out) {
  const std::vector<int64_t> rows = nearest_inputs(down);
  std::vector<int64_t> columns = nearest_inputs(across);
  for (int64_t& column : columns) column *= picture.pixel_step;
  const auto offset = [offsets = columns.data()](int64_t x) { return offsets[x]; };
  for (int64_t y = 0; y < down.count; ++y) {
    if (y && rows[y] == rows[y - 1]) std::memcpy(out[y], out[y - 1], out.step);
    else pick(picture, picture.at(rows[y], 0), across.count, offset, out[y]);
  }
}

// A strip of rows is laid on its side, so that each column of pixels is one line to blend.
void blend_columns(const Passes& passes, Input in, Output out, int64_t rows, int64_t channels,
                   const Weights& weights) {
  const int64_t strip = std::min(rows, kStrip), column = channels * strip;
  const int64_t in_bytes = weights.count * channels, out_bytes = weights.runs.size() * channels;
  const Buffer turned(in_bytes, strip), blended(out_bytes, strip);
  for (int64_t y = 0; y < rows; y += strip) {
    const int64_t top = block_start(y, strip, rows);
    passes.transpose(in.from(top), turned.lines(), strip, in_bytes);
    passes.blend({turned.lines().data, column}, {blended.lines().data, column}, column, weights);
    passes.transpose(blended.lines(), out.from(top), out_bytes, strip);
  }
}

void resize_smoothly(const Passes& passes, const Picture& whole, const Weights& down,
                     const Weights& across, bool vertical_first, Output out) {
  const Picture picture = whole.part(down.first, across.first, down.count, across.count);
  if (down.runs.empty() && across.runs.empty()) return pack(picture, out);

  Input in{picture.data, picture.row_step};
  std::optional<Buffer> packed;
  if (!picture.is_packed()) {
    pack(picture, packed.emplace(picture.height, picture.row_bytes()).lines());
    in = packed->lines();
  }
  if (across.runs.empty()) {
    passes.blend(in, out, out.step, down);
  } else if (down.runs.empty()) {
    blend_columns(passes, in, out, picture.height, picture.channels, across);
  } else if (vertical_first) {
    const Buffer between(down.runs.size(), picture.row_bytes());
    passes.blend(in, between.lines(), picture.row_bytes(), down);
    blend_columns(passes, between.lines(), out, down.runs.size(), picture.channels, across);
  } else {
    const Buffer between(picture.height, out.step);
    blend_columns(passes, in, between.lines(), picture.height, picture.channels, across);
    passes.blend(between.lines(), out, out.step, down);
  }
}

void check(const Axis& axis) {
  if (axis.length < 1 || axis.length > kLongestSide || axis.size < 1 || axis.size > kLongestSide)
    throw nb::value_error("heights and widths must be at least 1, and below 2**31");
  if (!(axis.start >= 0 && axis.extent > 0 && axis.start + axis.extent <= axis.length))
    throw nb::value_error("the box must lie within the picture, and not be empty");
  if (axis.first < 0 || axis.count < 0 || axis.count > axis.size - axis.first)
    throw nb::value_error("the window must lie within the resized picture");
}

}  // namespace

nb::object resize_pixels(nb::handle pixels, std::array<double, 4> box, std::array<int64_t, 2> size,
                         std::array<int64_t, 4> window, int resample, bool vertical_first,
                         bool portable) {
  const Picture picture = Picture::of(pixels);
  if (picture.channels != 1 && picture.channels != 3)
    throw nb::value_error("a picture must have 1 or 3 channels to be resized");
  const auto filter = static_cast<Filter>(resample);
  if (filter != Filter::kNearest && filter != Filter::kBilinear && filter != Filter::kBicubic)
    throw nb::value_error("resample must be 0 (nearest), 2 (bilinear) or 3 (bicubic)");
  const Axis down{picture.height, box[0], box[2], size[0], window[0], window[2]};
  const Axis across{picture.width, box[1], box[3], size[1], window[1], window[3]};
  check(down);
  check(across);

  nb::object result = empty(dtype_of(NPY_UINT8), {down.count, across.count, picture.channels});
  if (!down.count || !across.count) return result;
  const Output out{data_of<uint8_t>(result), across.count * picture.channels};
  const Passes* quick = portable ? nullptr : avx2_passes();

  std::optional<nb::gil_scoped_release> released;
  if (down.extent * across.extent * picture.channels + down.count * out.step >= kBytesWorthTheGil)
    released.emplace();
  if (filter == Filter::kNearest) resize_nearest(picture, down, across, out);
  else resize_smoothly(quick ? *quick : kPortablePasses, picture, weights_of(down, filter),
                       weights_of(across, filter), vertical_first, out);
  released.reset();
  return result;
}

}  // namespace batchline
