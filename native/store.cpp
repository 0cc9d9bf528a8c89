#include "store.h"

namespace batchline {
namespace {

Shape row_shape_of(PyArrayObject* array) {
  return Shape(PyArray_DIMS(array) + 1, PyArray_DIMS(array) + PyArray_NDIM(array));
}

void check_span(int64_t start, int64_t length, int64_t rows) {
  if (start < 0 || length < 0 || start > rows || length > rows - start)
    throw nb::index_error(("a span of " + std::to_string(length) + " rows from row " +
                           std::to_string(start) + " is out of range for " + std::to_string(rows) +
                           " rows")
                              .c_str());
}

}  // namespace

Store::Store(const nb::list& arrays, bool widen) {
  for (nb::handle array : arrays) chunks_.emplace_back(array, widen);
  if (chunks_.empty()) throw nb::value_error("a store needs at least one array");
  PyArrayObject* first = as_array(chunks_[0].array);
  row_shape_ = row_shape_of(first);
  dtype_ = widen ? dtype_of(NPY_INT64)
                 : nb::borrow(reinterpret_cast<PyObject*>(PyArray_DESCR(first)));
  if (chunks_[0].row_items > INT64_MAX / std::max<int64_t>(1, chunks_[0].out_item_bytes))
    throw nb::value_error("the rows are too large");
  row_bytes_ = chunks_[0].row_items * chunks_[0].out_item_bytes;
  int64_t rows = 0;
  for (const Chunk& chunk : chunks_) {
    PyArrayObject* array = as_array(chunk.array);
    if (!PyArray_EquivArrTypes(array, first) || row_shape_of(array) != row_shape_)
      throw nb::value_error("the arrays of a store must agree in dtype and in the shape of a row");
    if (chunk.rows > INT64_MAX - rows) throw nb::value_error("there are too many rows");
    ends_.push_back(rows += chunk.rows);
  }
}

nb::object Store::take(nb::handle given) const {
  const Integers indices(given);
  nb::object out = empty(dtype_, {indices.size()}, row_shape_);
  char* to = data_of(out);
  if (chunks_.size() == 1 && gather_directly(chunks_[0], indices, to)) return out;
  Copier copier(indices.size(), row_bytes_);
  for (int64_t i = 0; i < indices.size(); ++i) {
    const int64_t row = checked_row(indices[i], rows());
    const size_t chunk = interval_of(ends_, row);
    copier.copy(chunks_[chunk], row - first_row(chunk), 1, to + i * row_bytes_);
  }
  copier.finish();
  return out;
}

nb::object Store::windows(nb::handle given, int64_t length) const {
  const Integers starts(given);
  nb::object out = empty(dtype_, {starts.size(), length}, row_shape_);
  char* to = data_of(out);
  Copier copier(starts.size(), row_bytes_);
  for (int64_t i = 0; i < starts.size(); ++i)
    add_span(copier, starts[i], length, to + i * (length * row_bytes_));
  copier.finish();
  return out;
}

nb::object Store::slide(nb::handle given, int64_t count, int64_t first, int64_t stride,
                        int64_t length) const {
  check_span(first, 0, rows());
  if (count < 1 || stride < 1 || count - 1 > (rows() - first) / stride)
    throw nb::value_error("there must be windows, and they must all start within the store");
  const Integers indices(given);
  nb::object out = empty(dtype_, {indices.size(), length}, row_shape_);
  char* to = data_of(out);
  Copier copier(indices.size(), row_bytes_);
  for (int64_t i = 0; i < indices.size(); ++i) {
    const int64_t start = first + checked_row(indices[i], count) * stride;
    add_span(copier, start, length, to + i * (length * row_bytes_));
  }
  copier.finish();
  return out;
}

void Store::copy_spans(nb::handle given_starts, nb::handle given_lengths, nb::handle given_targets,
                       nb::handle given_out) const {
  const Integers starts(given_starts), lengths(given_lengths), targets(given_targets);
  if (lengths.size() != starts.size() || targets.size() != starts.size())
    throw nb::value_error("each span needs a start, a length and a target");
  const nb::object view = private_view(given_out);
  PyArrayObject* out = as_array(view);
  if (!PyArray_IS_C_CONTIGUOUS(out) || !PyArray_ISWRITEABLE(out) || PyArray_NDIM(out) == 0 ||
      !has_dtype(out) || row_shape_of(out) != row_shape_)
    throw nb::value_error("out must be contiguous and writable, with the store's dtype and rows");
  Copier copier(starts.size(), row_bytes_);
  for (int64_t i = 0; i < starts.size(); ++i) {
    const int64_t target = targets[i], length = lengths[i];
    check_span(target, length, PyArray_DIM(out, 0));
    add_span(copier, starts[i], length, PyArray_BYTES(out) + target * row_bytes_);
  }
  copier.finish();
}

void Store::add_span(Copier& copier, int64_t start, int64_t length, char* to) const {
  check_span(start, length, rows());
  for (size_t chunk = interval_of(ends_, start); length; ++chunk) {
    const int64_t here = std::min(length, ends_[chunk] - start);
    copier.copy(chunks_[chunk], start - first_row(chunk), here, to);
    start += here;
    length -= here;
    to += here * row_bytes_;
  }
}

bool Store::has_dtype(PyArrayObject* array) const {
  return PyArray_EquivTypes(PyArray_DESCR(array), reinterpret_cast<PyArray_Descr*>(dtype_.ptr()));
}

}  // namespace batchline
