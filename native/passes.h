// The two inner loops of a resize, once for each instruction set. All give the same bytes.
#pragma once

#include <cstdint>

#include "filters.h"

namespace batchline {

template <class Byte>
struct Lines {
  Byte* data;
  int64_t step;

  Byte* operator[](int64_t line) const { return data + line * step; }
  Lines from(int64_t line, int64_t byte = 0) const { return {(*this)[line] + byte, step}; }
  operator Lines<const uint8_t>() const { return {data, step}; }
};
using Input = Lines<const uint8_t>;
using Output = Lines<uint8_t>;

struct Passes {
  // Makes a line of `bytes` bytes for each run of `weights`: the rounded sum of that run's lines.
  void (*blend)(Input in, Output out, int64_t bytes, const Weights& weights);
  // out[byte][line] = in[line][byte]
  void (*transpose)(Input in, Output out, int64_t lines, int64_t bytes);
};

extern const Passes kPortablePasses;

// Null if this processor, or this build, has no AVX2.
const Passes* avx2_passes();

// Where the block that is due `at` starts. The last one overlaps, so as to end at `size >= block`.
inline int64_t block_start(int64_t at, int64_t block, int64_t size) {
  return at + block > size ? size - block : at;
}

}  // namespace batchline
