// One batch's sequences as spans of a flat array, which is how batch programs hold them.
#pragma once

#include "arrays.h"

namespace batchline {

// Lays sequences end to end. `add` is to be called once for each.
class Runs {
 public:
  explicit Runs(npy_intp count)
      : starts_(empty(dtype_of(NPY_INT64), {count})),
        lengths_(empty(dtype_of(NPY_INT64), {count})),
        start_(data_of<int64_t>(starts_)),
        length_(data_of<int64_t>(lengths_)) {}

  void add(int64_t length) {
    if (length > INT64_MAX - steps_) throw nb::value_error("the sequences are too long");
    *start_++ = steps_;
    steps_ += *length_++ = length;
    width_ = std::max(width_, length);
  }
  int64_t steps() const { return steps_; }
  nb::tuple of(nb::handle values) const { return nb::make_tuple(values, starts_, lengths_, width_); }

 private:
  nb::object starts_, lengths_;
  int64_t *start_, *length_, steps_ = 0, width_ = 0;
};

nb::tuple join_ints(const nb::list& lists);
nb::object pad_runs(nb::handle values, nb::handle starts, nb::handle lengths, int64_t width,
                    const nb::bytes& fill, bool left);

}  // namespace batchline
