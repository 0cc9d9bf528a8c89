// Rows of varying length: a store, cut up by offsets.
#pragma once

#include "store.h"

namespace batchline {

// Each chunk of the store has offsets of its own, as in an Arrow file. They are checked as they
// are used, so a mapped file opens without being read.
class Sequences {
 public:
  Sequences(const Store& values, const nb::list& offsets);

  int64_t rows() const { return ends_.back(); }
  nb::tuple spans(nb::handle indices) const;
  nb::tuple pad(nb::handle indices, const nb::bytes& fill, int64_t max_length, bool left) const;
  nb::tuple join(nb::handle indices) const;
  nb::list strings(nb::handle indices, bool decode) const;

 private:
  struct Offsets {
    nb::object array;
    const char* data;
    int64_t rows, stride;
    bool wide;  // int64, not int32
  };
  struct Found {
    size_t chunk;
    int64_t start, length;  // within that chunk
  };
  std::vector<Found> find(const Integers& indices) const;
  void expect_next(const Integers& indices) const;

  Store values_;
  std::vector<Offsets> offsets_;
  std::vector<int64_t> ends_;
};

}  // namespace batchline
