// The bindings. src/batchline/_native.pyi documents them.
#define BATCHLINE_IMPORTS_NUMPY
#include "fingerprint.h"
#include "gather.h"
#include "packing.h"
#include "permutation.h"
#include "planes.h"
#include "randperm.h"
#include "resize.h"
#include "runs.h"
#include "seeder.h"
#include "sequences.h"

namespace batchline {
namespace {

// The ints at `indices` of a Python list, read in place.
nb::object lookup(const nb::list& items, nb::handle given) {
  const Integers indices(given);
  nb::object out = empty(dtype_of(NPY_INT64), {indices.size()});
  int64_t* values = data_of<int64_t>(out);
  const auto item = [&](int64_t i) {
    return PyList_GET_ITEM(items.ptr(), checked_row(indices[i], items.size()));
  };
  for (int64_t i = 0; i < indices.size(); ++i) prefetch(item(i));
  for (int64_t i = 0; i < indices.size(); ++i) {
    PyObject* number = item(i);
    if (!PyLong_CheckExact(number) && Py_TYPE(number) != &PyInt64ArrType_Type)
      throw nb::type_error("the list must hold ints");
    values[i] = PyLong_AsLongLong(number);
    if (values[i] == -1 && PyErr_Occurred()) throw nb::python_error();
  }
  return out;
}

}  // namespace
}  // namespace batchline

NB_MODULE(_native, module) {
  using namespace batchline;
  using namespace nb::literals;
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  nb::set_leak_warnings(false);  // a dataset that is alive at exit is no leak

  nb::class_<Store>(module, "Store")
      .def(nb::init<const nb::list&, bool>(), "arrays"_a, "widen"_a = false)
      .def("__len__", &Store::rows)
      .def("take", &Store::take)
      .def("windows", &Store::windows)
      .def("slide", &Store::slide)
      .def("copy_spans", &Store::copy_spans);
  nb::class_<Sequences>(module, "Sequences")
      .def(nb::init<const Store&, const nb::list&>())
      .def("__len__", &Sequences::rows)
      .def("spans", &Sequences::spans)
      .def("pad", &Sequences::pad)
      .def("join", &Sequences::join)
      .def("strings", &Sequences::strings);
  nb::class_<Gather>(module, "Gather")
      .def_static("dense", &Gather::dense, "store"_a, "finish"_a.none())
      .def_static("padded", &Gather::padded, "sequences"_a, "fill"_a, "max_length"_a, "left"_a,
                  "finish"_a.none(), "finish_rest"_a.none(), "kind"_a)
      .def_static("group", &Gather::group)
      .def("after", &Gather::after)
      .def("while_same", &Gather::while_same, "owner"_a, "name"_a, "value"_a.none())
      .def("while_equal", &Gather::while_equal)
      .def("while_unwritten", &Gather::while_unwritten)
      .def("take", &Gather::take, "indices"_a.none());
  nb::class_<Seeder>(module, "Seeder")
      .def(nb::init<const nb::list&>())
      .def("seed", &Seeder::seed);
  nb::class_<Fingerprint>(module, "Fingerprint")
      .def(nb::init<nb::object, int64_t>())
      .def("add", &Fingerprint::add, "value"_a.none())
      .def_prop_ro("value", &Fingerprint::value);
  module.def("best_fit", &best_fit);
  module.def("join_ints", &join_ints);
  module.def("lookup", &lookup);
  module.def("pad_runs", &pad_runs);
  module.def("permute", &permute);
  module.def("randperm", &randperm);
  module.def("resize_pixels", &resize_pixels, "pixels"_a, "box"_a, "size"_a, "window"_a,
             "resample"_a, "vertical_first"_a, "portable"_a = false);
  module.def("write_planes", &write_planes, "pictures"_a, "table"_a, "out"_a.none());
}
