#include "sequences.h"

#include <cstring>

#include "runs.h"

namespace batchline {
namespace {

NB_INLINE int64_t load(const char* address, bool wide) {
  int64_t value;
  int32_t narrow;
  if (wide) std::memcpy(&value, address, sizeof value);
  else std::memcpy(&narrow, address, sizeof narrow), value = narrow;
  return value;
}

}  // namespace

Sequences::Sequences(const Store& values, const nb::list& offsets) : values_(values) {
  int64_t rows = 0;
  for (nb::handle given : offsets) {
    nb::object view = private_view(given);
    PyArrayObject* array = as_array(view);
    if (PyArray_NDIM(array) != 1 || PyArray_DIM(array, 0) == 0 || !PyArray_ISSIGNED(array) ||
        !PyArray_ISNOTSWAPPED(array) || PyArray_ITEMSIZE(array) < 4)
      throw nb::type_error("offsets must be flat int32 or int64 arrays of at least one entry");
    offsets_.push_back({view, PyArray_BYTES(array), PyArray_DIM(array, 0) - 1,
                        PyArray_STRIDE(array, 0), PyArray_ITEMSIZE(array) == 8});
    if (offsets_.back().rows > INT64_MAX - rows) throw nb::value_error("there are too many rows");
    ends_.push_back(rows += offsets_.back().rows);
  }
  if (offsets_.size() != values_.chunks_.size())
    throw nb::value_error("each array of values needs one array of offsets");
}

std::vector<Sequences::Found> Sequences::find(const Integers& indices) const {
  std::vector<Found> found(indices.size());
  // Two passes, so that all the offsets are on their way before the first is needed.
  for (int64_t i = 0; i < indices.size(); ++i) {
    const int64_t row = checked_row(indices[i], rows());
    const size_t chunk = interval_of(ends_, row);
    const Offsets& offsets = offsets_[chunk];
    found[i] = {chunk, row - (ends_[chunk] - offsets.rows), 0};
    prefetch(offsets.data + found[i].start * offsets.stride);
  }
  for (int64_t i = 0; i < indices.size(); ++i) {
    const Offsets& offsets = offsets_[found[i].chunk];
    const char* entry = offsets.data + found[i].start * offsets.stride;
    const int64_t start = load(entry, offsets.wide);
    const int64_t stop = load(entry + offsets.stride, offsets.wide);
    const int64_t available = values_.chunks_[found[i].chunk].rows;
    if (start < 0 || stop < start || stop > available)
      throw nb::value_error(("row " + std::to_string(indices[i]) + " has bad offsets: " +
                             std::to_string(start) + " to " + std::to_string(stop) + ", in " +
                             std::to_string(available) + " values")
                                .c_str());
    found[i].start = start;
    found[i].length = stop - start;
  }
  return found;
}

// The offsets of the batch after next, and with those that have come, the next batch's values.
void Sequences::expect_next(const Integers& indices) const {
  const int64_t count = indices.size(), end = count + indices.following(2 * count);
  for (int64_t i = count; i < end; ++i) {
    if (indices[i] < 0 || indices[i] >= rows()) continue;
    const size_t chunk = interval_of(ends_, indices[i]);
    const Offsets& offsets = offsets_[chunk];
    const char* entry = offsets.data + (indices[i] - ends_[chunk] + offsets.rows) * offsets.stride;
    if (i >= 2 * count) {
      prefetch<Need::kSoon>(entry);
      prefetch<Need::kSoon>(entry + offsets.stride);
      continue;
    }
    const int64_t start = load(entry, offsets.wide);
    const int64_t stop = load(entry + offsets.stride, offsets.wide);
    if (start >= 0 && stop > start) expect_rows(values_.chunks_[chunk], start, stop - start);
  }
}

nb::tuple Sequences::spans(nb::handle indices) const {
  const std::vector<Found> found = find(Integers(indices));
  const npy_intp count = found.size();
  nb::object starts = empty(dtype_of(NPY_INT64), {count});
  nb::object lengths = empty(dtype_of(NPY_INT64), {count});
  int64_t *start = data_of<int64_t>(starts), *length = data_of<int64_t>(lengths);
  for (const Found& row : found) {
    *start++ = values_.first_row(row.chunk) + row.start;
    *length++ = row.length;
  }
  return nb::make_tuple(starts, lengths);
}

nb::tuple Sequences::pad(nb::handle given, const nb::bytes& fill, int64_t max_length,
                         bool left) const {
  if (static_cast<int64_t>(fill.size()) != values_.chunks_[0].out_item_bytes)
    throw nb::value_error("fill must be the bytes of one item");
  if (max_length < 0) throw nb::value_error("max_length must not be negative");
  const Integers indices(given);
  std::vector<Found> found = find(indices);
  int64_t width = 0;
  for (Found& row : found) {
    row.length = std::min(row.length, max_length);
    width = std::max(width, row.length);
  }
  const npy_intp count = found.size();
  nb::object values = empty(values_.dtype_, {count, width}, values_.row_shape_);
  nb::object lengths = empty(dtype_of(NPY_INT64), {count});
  nb::object mask = empty(dtype_of(NPY_BOOL), {count, width});
  char *to = data_of(values), *real = data_of(mask);
  int64_t* length = data_of<int64_t>(lengths);
  std::memset(real, 0, count * width);

  const int64_t step_bytes = values_.row_bytes_;
  Copier copier(2 * count, step_bytes, fill.c_str(), fill.size());
  const bool small = copier.fill_at_once(count * width, to);
  for (const Found& row : found) {
    const int64_t padding = width - row.length, first = left ? padding : 0;
    copier.copy(values_.chunks_[row.chunk], row.start, row.length, to + first * step_bytes);
    if (!small) copier.fill(padding, left ? to : to + row.length * step_bytes);
    std::memset(real + first, 1, row.length);
    *length++ = row.length;
    to += width * step_bytes;
    real += width;
  }
  copier.finish();
  expect_next(indices);
  return nb::make_tuple(values, lengths, mask);
}

nb::tuple Sequences::join(nb::handle given) const {
  const Integers indices(given);
  const std::vector<Found> found = find(indices);
  Runs runs(found.size());
  for (const Found& row : found) runs.add(row.length);
  nb::object values = empty(values_.dtype_, {runs.steps()}, values_.row_shape_);
  char* to = data_of(values);
  Copier copier(found.size(), values_.row_bytes_);
  for (const Found& row : found) {
    copier.copy(values_.chunks_[row.chunk], row.start, row.length, to);
    to += row.length * values_.row_bytes_;
  }
  copier.finish();
  expect_next(indices);
  return runs.of(values);
}

nb::list Sequences::strings(nb::handle indices, bool decode) const {
  nb::list out;
  for (const Found& row : find(Integers(indices))) {
    const Chunk& chunk = values_.chunks_[row.chunk];
    const bool bytes = chunk.row_items * chunk.item_bytes == 1;
    if (row.length && (!bytes || (row.length > 1 && chunk.stride != 1)))
      throw nb::type_error("strings need contiguous bytes");
    chunk.follow_tensor();
    const char* text = row.length ? chunk.data + row.start * chunk.stride : "";
    out.append(own(decode ? PyUnicode_DecodeUTF8(text, row.length, "surrogatepass")
                          : PyBytes_FromStringAndSize(text, row.length)));
  }
  return out;
}

}  // namespace batchline
