#include "runs.h"

#include "copier.h"

namespace batchline {

nb::tuple join_ints(const nb::list& lists) {
  const nb::tuple rows(lists);
  Runs runs(rows.size());
  for (nb::handle row : rows) {
    if (!PyList_CheckExact(row.ptr())) throw nb::type_error("each row must be a list");
    runs.add(PyList_GET_SIZE(row.ptr()));
  }
  // Allocating an array runs no Python code, so the lists are still as they were.
  nb::object values = empty(dtype_of(NPY_INT64), {runs.steps()});
  int64_t* to = data_of<int64_t>(values);
  for (nb::handle row : rows) {
    for (Py_ssize_t step = 0; step < PyList_GET_SIZE(row.ptr()); ++step, ++to) {
      PyObject* number = PyList_GET_ITEM(row.ptr(), step);
      if (!PyLong_CheckExact(number)) throw nb::type_error("the rows must hold ints");
      *to = PyLong_AsLongLong(number);
      if (*to == -1 && PyErr_Occurred()) throw nb::python_error();
    }
  }
  return runs.of(values);
}

nb::object pad_runs(nb::handle values, nb::handle given_starts, nb::handle given_lengths,
                    int64_t width, const nb::bytes& fill, bool left) {
  const Integers starts(given_starts), lengths(given_lengths);
  const Chunk chunk(values, false);
  if (static_cast<int64_t>(fill.size()) != chunk.item_bytes)
    throw nb::value_error("fill must be the bytes of one item");
  if (starts.size() != lengths.size()) throw nb::value_error("each start needs a length");
  PyArrayObject* array = as_array(chunk.array);
  const Shape step(PyArray_DIMS(array) + 1, PyArray_DIMS(array) + PyArray_NDIM(array));
  nb::object out =
      empty(reinterpret_cast<PyObject*>(PyArray_DESCR(array)), {starts.size(), width}, step);

  const int64_t step_bytes = chunk.row_items * chunk.item_bytes;
  char* to = data_of(out);
  Copier copier(2 * starts.size(), step_bytes, fill.c_str(), fill.size());
  const bool small = step_bytes && copier.fill_at_once(starts.size() * width, to);
  for (int64_t i = 0; i < starts.size(); ++i, to += width * step_bytes) {
    const int64_t start = starts[i], length = lengths[i];
    if (length > width) throw nb::value_error("a sequence is longer than it is to be padded to");
    if (start < 0 || length < 0 || start > chunk.rows - length)
      throw nb::index_error("a sequence lies outside the values");
    const int64_t padding = width - length;
    copier.copy(chunk, start, length, left ? to + padding * step_bytes : to);
    if (!small) copier.fill(padding, left ? to : to + length * step_bytes);
  }
  copier.finish();
  return out;
}

}  // namespace batchline
