#include "copier.h"

#include <algorithm>
#include <cstring>
#include <system_error>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

namespace batchline {
namespace {

constexpr int64_t kReleaseGilBytes = 128 << 10;  // below this, retaking the GIL costs more
constexpr int64_t kBytesPerThread = 4 << 20;     // below this, starting a thread costs more
constexpr int64_t kMaxThreads = 4;               // more would only queue for memory
constexpr int64_t kPieceBytes = 1 << 20;
constexpr size_t kPrefetchSpans = 16;
constexpr int64_t kPrefetchRows = 32;
constexpr int64_t kPrefetchBytes = 512;  // the hardware follows longer runs by itself
constexpr int64_t kPrefetchColumns = 16;
constexpr int64_t kCacheLine = 64;

int64_t usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

// Items go through memcpy because a mapped file need not be aligned.
template <class From, class To>
void convert_items(char* __restrict to, const char* __restrict from, int64_t count, int64_t stride,
                   int64_t) {
  auto convert = [&](int64_t step) {
    for (int64_t i = 0; i < count; ++i) {
      From stored;
      std::memcpy(&stored, from + i * step, sizeof stored);
      const To delivered = stored;
      std::memcpy(to + i * sizeof delivered, &delivered, sizeof delivered);
    }
  };
  if (stride == sizeof(From)) convert(sizeof(From));  // a constant step lets the compiler vectorise
  else convert(stride);
}

void copy_any_items(char* to, const char* from, int64_t count, int64_t stride, int64_t size) {
  for (int64_t i = 0; i < count; ++i) std::memmove(to + i * size, from + i * stride, size);
}

CopyItems copier_of(int64_t item_bytes) {
  switch (item_bytes) {
    case 1: return convert_items<uint8_t, uint8_t>;
    case 2: return convert_items<uint16_t, uint16_t>;
    case 4: return convert_items<uint32_t, uint32_t>;
    case 8: return convert_items<uint64_t, uint64_t>;
    default: return copy_any_items;
  }
}

CopyItems widener_of(PyArrayObject* array) {
  if (PyArray_ISINTEGER(array) && PyArray_ISNOTSWAPPED(array)) {
    const bool sign = PyArray_ISSIGNED(array);
    switch (PyArray_ITEMSIZE(array)) {
      case 1: return sign ? convert_items<int8_t, int64_t> : convert_items<uint8_t, int64_t>;
      case 2: return sign ? convert_items<int16_t, int64_t> : convert_items<uint16_t, int64_t>;
      case 4: return sign ? convert_items<int32_t, int64_t> : convert_items<uint32_t, int64_t>;
    }
  }
  throw nb::type_error("only native integers of up to 32 bits widen to int64");
}

char* copy_axes(const Chunk& chunk, size_t axis, char* to, const char* from) {
  const auto [size, stride] = chunk.axes[axis];
  if (axis + 1 == chunk.axes.size()) {
    chunk.copy_items(to, from, size, stride, chunk.item_bytes);
    return to + size * chunk.out_item_bytes;
  }
  for (int64_t i = 0; i < size; ++i) to = copy_axes(chunk, axis + 1, to, from + i * stride);
  return to;
}

// Rows of a column-major array, an item at a time.
template <class Item>
void copy_few_columns(const Chunk& chunk, char* to, const char* from, int64_t rows) {
  constexpr int64_t kSize = sizeof(Item);
  const auto [columns, stride] = chunk.axes[0];
  for (int64_t column = 0; column < columns; ++column)
#ifdef __GNUC__
#pragma GCC unroll 4
#endif
    for (int64_t row = 0; row < rows; ++row)
      std::memcpy(to + (row * columns + column) * kSize, from + column * stride + row * kSize, kSize);
}

#ifdef __GNUC__

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Four{__VA_ARGS__})
#endif

// The same, turned over in squares of four. Those at the ends overlap.
template <class Item>
NB_INLINE void copy_columns(const Chunk& chunk, char* to, const char* from, int64_t rows) {
  typedef Item Four __attribute__((vector_size(4 * sizeof(Item)), aligned(1), may_alias));
  constexpr int64_t kSize = sizeof(Item);
  const int64_t columns = chunk.axes[0].size, stride = chunk.axes[0].stride;
  for (int64_t top = 0; top < rows; top += 4) {
    const int64_t row = std::min(top, rows - 4);
    for (int64_t left = 0; left < columns; left += 4) {
      const int64_t column = std::min(left, columns - 4);
      const auto in = [&](int k) { return (const Four*)(from + (column + k) * stride + row * kSize); };
      const auto out = [&](int k) { return (Four*)(to + ((row + k) * columns + column) * kSize); };
      const Four a = *in(0), b = *in(1), c = *in(2), d = *in(3);
      const Four ab02 = SHUFFLE(a, b, 0, 4, 2, 6), ab13 = SHUFFLE(a, b, 1, 5, 3, 7);
      const Four cd02 = SHUFFLE(c, d, 0, 4, 2, 6), cd13 = SHUFFLE(c, d, 1, 5, 3, 7);
      *out(0) = SHUFFLE(ab02, cd02, 0, 1, 4, 5);
      *out(1) = SHUFFLE(ab13, cd13, 0, 1, 4, 5);
      *out(2) = SHUFFLE(ab02, cd02, 2, 3, 6, 7);
      *out(3) = SHUFFLE(ab13, cd13, 2, 3, 6, 7);
    }
  }
}

#else  // MSVC has no vector types

template <class Item>
void copy_columns(const Chunk& chunk, char* to, const char* from, int64_t rows) {
  copy_few_columns<Item>(chunk, to, from, rows);
}

#endif

VECTORISED void copy_column_major(const Chunk& chunk, char* to, const char* from, int64_t rows) {
  const bool few = std::min(rows, chunk.row_items) < 4, wide = chunk.item_bytes == 8;
  if (few) (wide ? copy_few_columns<uint64_t> : copy_few_columns<uint32_t>)(chunk, to, from, rows);
  else if (wide) copy_columns<uint64_t>(chunk, to, from, rows);
  else copy_columns<uint32_t>(chunk, to, from, rows);
}

// The `data_ptr` method of the torch storage that owns an array's memory, if one does.
nb::object storage_address_of(PyArrayObject* array) {
  nb::handle owner = PyArray_BASE(array);
  while (owner.is_valid() && PyArray_Check(owner.ptr())) owner = PyArray_BASE(as_array(owner));
  if (!owner.is_valid() || !nb::hasattr(owner, "untyped_storage")) return {};
  return owner.attr("untyped_storage")().attr("data_ptr");
}

template <Need kNeed = Need::kNow>
NB_INLINE void prefetch_bytes(const char* from, int64_t bytes, int64_t most = kPrefetchBytes) {
  const auto first = reinterpret_cast<uintptr_t>(from);
  const uintptr_t end = first + std::min(bytes, most);
  for (uintptr_t line = first - first % kCacheLine; line < end; line += kCacheLine)
    prefetch<kNeed>(reinterpret_cast<const void*>(line));
}

NB_INLINE void gather_rows(const Chunk& chunk, const Integers& indices, char* to, int64_t bytes) {
  const char* const data = chunk.data;
  const int64_t count = indices.size(), rows = chunk.rows, stride = chunk.stride;
  const int64_t known = count + indices.following(kPrefetchRows);
  const bool asked = std::exchange(chunk.asked_from, indices.data() + count) == indices.data();
  for (int64_t i = 0, ahead = asked ? kPrefetchRows : 0; i < count; ++i) {
    for (; ahead < std::min(i + kPrefetchRows + 1, known); ++ahead)
      if (const int64_t row = indices[ahead]; row >= 0 && row < rows)
        prefetch_bytes<Need::kSoon>(data + row * stride, bytes);
    std::memcpy(to + i * bytes, data + checked_row(indices[i], rows) * stride, bytes);
  }
}

}  // namespace

bool gather_directly(const Chunk& chunk, const Integers& indices, char* to) {
  const int64_t bytes = chunk.row_items * chunk.item_bytes;
  if (!chunk.plain_rows || !bytes || indices.size() >= kReleaseGilBytes / bytes) return false;
  if (chunk.storage_address.is_valid()) chunk.follow_tensor();
  if (bytes == 8) gather_rows(chunk, indices, to, 8);  // a constant size spares a label the call
  else if (bytes == 4) gather_rows(chunk, indices, to, 4);
  else gather_rows(chunk, indices, to, bytes);
  return true;
}

void expect_rows(const Chunk& chunk, int64_t first, int64_t rows) {
  if (first >= 0 && rows > 0 && first <= chunk.rows - rows)
    prefetch_bytes<Need::kSoon>(chunk.data + first * chunk.stride,
                                rows * chunk.row_items * chunk.item_bytes, 2 * kPrefetchBytes);
}

Chunk::Chunk(nb::handle source, bool widen) : array(private_view(source)) {
  PyArrayObject* view = as_array(array);
  if (PyArray_NDIM(view) == 0) throw nb::value_error("an array with no axes has no rows");
  if (PyDataType_REFCHK(PyArray_DESCR(view)))
    throw nb::type_error("an array of Python objects cannot be copied as bytes");
  if (PyArray_ITEMSIZE(view) == 0) throw nb::type_error("the dtype has no size");
  data = PyArray_BYTES(view);
  storage_address = storage_address_of(view);
  if (storage_address.is_valid())
    storage_offset = reinterpret_cast<uintptr_t>(data) - nb::cast<uintptr_t>(storage_address());
  rows = PyArray_DIM(view, 0);
  stride = PyArray_STRIDE(view, 0);
  item_bytes = PyArray_ITEMSIZE(view);
  out_item_bytes = widen ? sizeof(int64_t) : item_bytes;
  copy_items = widen ? widener_of(view) : copier_of(item_bytes);
  row_items = 1;
  for (int axis = 1; axis < PyArray_NDIM(view); ++axis) {
    const Axis next{PyArray_DIM(view, axis), PyArray_STRIDE(view, axis)};
    row_items *= next.size;
    if (next.size == 1) continue;
    if (!axes.empty() && axes.back().stride == next.size * next.stride)
      axes.back() = {axes.back().size * next.size, next.stride};
    else
      axes.push_back(next);
  }
  if (axes.empty()) axes.push_back({1, item_bytes});
  plain_rows = !widen && axes.size() == 1 && axes[0].stride == item_bytes;
  column_major = !widen && axes.size() == 1 && stride == item_bytes && row_items > 1 &&
                 (item_bytes == 4 || item_bytes == 8);
}

void Chunk::follow_tensor() const {
  if (storage_address.is_valid())
    data = reinterpret_cast<const char*>(nb::cast<uintptr_t>(storage_address()) + storage_offset);
}

Copier::Copier(int64_t expected_spans, int64_t row_bytes, const char* fill_item, int64_t item_bytes)
    : row_bytes_(row_bytes),
      piece_rows_(row_bytes ? std::max<int64_t>(1, kPieceBytes / row_bytes) : INT64_MAX),
      fill_item_(fill_item),
      item_bytes_(item_bytes),
      fill_is_one_byte_(std::all_of(fill_item, fill_item + item_bytes,
                                    [&](char byte) { return byte == *fill_item; })) {
  spans_.reserve(std::min<size_t>(expected_spans, kMaxSpans));
}

bool Copier::fill_at_once(int64_t rows, char* to) const {
  if (!fill_is_one_byte_ || rows * row_bytes_ >= kReleaseGilBytes) return false;
  std::memset(to, *fill_item_, rows * row_bytes_);
  return true;
}

void Copier::finish() {
  const int64_t bytes = rows_ * row_bytes_;
  if (bytes >= kReleaseGilBytes) {
    nb::gil_scoped_release released;
    const int64_t wanted = std::min(bytes / kBytesPerThread, kMaxThreads);
    run_on_threads(wanted > 1 ? std::min(wanted, usable_cores()) : 1);
  } else if (bytes) {
    run(0, spans_.size());
  }
  spans_.clear();
  rows_ = 0;
}

// Threads are started afresh each time: a standing pool would not survive a fork.
void Copier::run_on_threads(int64_t threads) const {
  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  size_t begin = 0;
  for (int64_t helper = 1; helper < threads; ++helper) {
    size_t end = begin;
    for (int64_t rows = 0; end < spans_.size() && rows < rows_ / threads; ++end)
      rows += spans_[end].rows;
    try {
      helpers.emplace_back(&Copier::run, this, begin, end);
    } catch (const std::system_error&) {
      break;  // this thread does the rest
    }
    begin = end;
  }
  run(begin, spans_.size());
  for (std::thread& helper : helpers) helper.join();
}

void Copier::run(size_t begin, size_t end) const {
  for (size_t i = begin; i < std::min(begin + kPrefetchSpans, end); ++i) prefetch_span(spans_[i]);
  for (size_t i = begin; i < end; ++i) {
    if (i + kPrefetchSpans < end) prefetch_span(spans_[i + kPrefetchSpans]);
    if (spans_[i].chunk) copy_span(spans_[i]);
    else fill_span(spans_[i]);
  }
}

NB_INLINE void Copier::prefetch_span(const Span& span) const {
  if (!span.chunk) return;
  if (span.chunk->column_major) {
    const auto [columns, stride] = span.chunk->axes[0];
    for (int64_t column = 0; column < std::min(columns, kPrefetchColumns); ++column)
      prefetch_bytes(span.from + column * stride, span.rows * span.chunk->item_bytes, 2 * kCacheLine);
    return;
  }
  const int64_t stored = span.rows * span.chunk->row_items * span.chunk->item_bytes;
  prefetch_bytes(span.from, stored);
}

NB_INLINE void Copier::copy_span(const Span& span) const {
  const Chunk& chunk = *span.chunk;
  if (chunk.plain_rows && (span.rows == 1 || chunk.stride == row_bytes_)) {
    const int64_t bytes = span.rows * row_bytes_;
    if (bytes == 8) std::memmove(span.to, span.from, 8);  // a label: spare it the call
    else std::memmove(span.to, span.from, bytes);
  } else if (chunk.row_items == 1) {
    chunk.copy_items(span.to, span.from, span.rows, chunk.stride, chunk.item_bytes);
  } else if (chunk.column_major && span.rows > 1) {
    copy_column_major(chunk, span.to, span.from, span.rows);
  } else {
    for (int64_t row = 0; row < span.rows; ++row)
      copy_axes(chunk, 0, span.to + row * row_bytes_, span.from + row * chunk.stride);
  }
}

void Copier::fill_span(const Span& span) const {
  const int64_t bytes = span.rows * row_bytes_;
  if (fill_is_one_byte_) std::memset(span.to, *fill_item_, bytes);
  else copier_of(item_bytes_)(span.to, fill_item_, bytes / item_bytes_, 0, item_bytes_);
}

}  // namespace batchline
