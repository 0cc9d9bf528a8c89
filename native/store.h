// Rows held in one array or several, and the gathers over them.
#pragma once

#include <algorithm>

#include "copier.h"

namespace batchline {

// Which of `ends`' intervals holds `row`. The search has no branch: shuffled rows defeat prediction.
inline size_t interval_of(const std::vector<int64_t>& ends, int64_t row) {
  size_t first = 0;
  for (size_t count = ends.size(); count > 1; count -= count / 2)
    first += ends[first + count / 2 - 1] <= row ? count / 2 : 0;
  return first;
}

class Store {
 public:
  Store(const nb::list& arrays, bool widen);

  int64_t rows() const { return ends_.back(); }
  nb::object take(nb::handle indices) const;
  nb::object windows(nb::handle starts, int64_t length) const;
  nb::object slide(nb::handle indices, int64_t count, int64_t first, int64_t stride,
                   int64_t length) const;
  void copy_spans(nb::handle starts, nb::handle lengths, nb::handle targets, nb::handle out) const;

 private:
  friend class Sequences;

  int64_t first_row(size_t chunk) const { return ends_[chunk] - chunks_[chunk].rows; }
  void add_span(Copier& copier, int64_t start, int64_t length, char* to) const;
  bool has_dtype(PyArrayObject* array) const;

  std::vector<Chunk> chunks_;
  std::vector<int64_t> ends_;  // where each chunk stops, counting through all of them
  nb::object dtype_;           // as delivered, like `row_bytes_`
  Shape row_shape_;
  int64_t row_bytes_;
};

}  // namespace batchline
