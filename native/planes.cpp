#include "planes.h"

#include <cstring>
#include <optional>

#include "picture.h"

namespace batchline {
namespace {

constexpr int64_t kLevels = 256;

// One plane, from one channel. `Step` is the distance between pixels, or 0 if it is not known
// when compiling. Plain loads are used, since vector gathers are slow on many processors.
template <int64_t Size, int64_t Step>
void look_up(const Picture picture, const char* __restrict table, char* __restrict to) {
  constexpr int64_t kGroup = 8;
  const int64_t step = Step ? Step : picture.pixel_step;
  for (int64_t y = 0; y < picture.height; ++y, to += picture.width * Size) {
    const uint8_t* __restrict from = picture.at(y, 0);
    const auto put = [&](int64_t x) {
      std::memcpy(to + x * Size, table + from[x * step] * Size, Size);
    };
    int64_t x = 0;
    for (; x + kGroup <= picture.width; x += kGroup)
      for (int64_t i = 0; i < kGroup; ++i) put(x + i);
    for (; x < picture.width; ++x) put(x);
  }
}

template <int64_t Size>
void look_up(const Picture& picture, const char* table, char* to) {
  switch (picture.pixel_step) {
    case 1: return look_up<Size, 1>(picture, table, to);
    case -1: return look_up<Size, -1>(picture, table, to);
    case 3: return look_up<Size, 3>(picture, table, to);
    case -3: return look_up<Size, -3>(picture, table, to);
    default: return look_up<Size, 0>(picture, table, to);
  }
}

template <int64_t Step>
[[gnu::always_inline]] inline void copy_rows(const Picture picture, char* __restrict to) {
  const int64_t width = picture.width;
  for (int64_t y = 0; y < picture.height; ++y, to += width) {
    const uint8_t* __restrict from = picture.at(y, Step < 0 ? width - 1 : 0);
    for (int64_t x = 0; x < width; ++x) to[x] = from[x * (Step < 0 ? -Step : Step)];
    // Reading backwards in threes does not vectorise. Reversing does, and the row is in the cache.
    char* __restrict back = to + width - 1;
    for (int64_t x = 0; Step < 0 && x < width / 2; ++x) std::swap(to[x], back[-x]);
  }
}

// What `look_up` does with a table that changes nothing, in vector instructions.
VECTORISED void copy_plane(const Picture& picture, const char* table, char* to) {
  switch (picture.pixel_step) {
    case 1: return copy_rows<1>(picture, to);
    case -1: return copy_rows<-1>(picture, to);
    case 3: return copy_rows<3>(picture, to);
    case -3: return copy_rows<-3>(picture, to);
    default: return look_up<1, 0>(picture, table, to);
  }
}

using Writer = void (*)(const Picture&, const char*, char*);

Writer writer_for(const char* table, int64_t planes, int64_t size) {
  if (size == 8) return look_up<8>;
  if (size == 4) return look_up<4>;
  if (size == 2) return look_up<2>;
  uint8_t changes = 0;
  for (int64_t i = 0; i < planes * kLevels; ++i) changes |= table[i] ^ i;
  if (changes) return look_up<1>;
  return [](const Picture& picture, const char* same, char* to) { copy_plane(picture, same, to); };
}

std::string shape_of(const Picture& picture) {
  return "(" + std::to_string(picture.height) + ", " + std::to_string(picture.width) + ", " +
         std::to_string(picture.channels) + ")";
}

// Pictures of one shape, kept alive whatever another thread does to the list that they came in.
struct Batch {
  nb::object owner;
  Picture first;
  std::vector<Picture> pictures;

  explicit Batch(nb::handle given) {
    if (PyArray_Check(given.ptr())) read_array(given);
    else read_list(given);
  }

  void read_array(nb::handle array) {
    first = Picture::of(array, 4);
    pictures.assign(PyArray_DIM(as_array(array), 0), first);
    const int64_t step = PyArray_STRIDE(as_array(array), 0);
    for (size_t n = 1; n < pictures.size(); ++n) pictures[n].data = pictures[n - 1].data + step;
  }

  void read_list(nb::handle list) {
    owner = own(PySequence_Tuple(list.ptr()));
    pictures.reserve(nb::len(owner));
    for (nb::handle item : nb::borrow<nb::tuple>(owner)) {
      const Picture picture = Picture::of(item);
      if (pictures.empty()) first = picture;
      if (picture.height != first.height || picture.width != first.width ||
          picture.channels != first.channels)
        throw nb::value_error(("pictures must have one shape, but number 0 has " + shape_of(first) +
                               " and number " + std::to_string(pictures.size()) + " has " +
                               shape_of(picture)).c_str());
      pictures.push_back(picture);
    }
    if (pictures.empty()) throw nb::value_error("a list of pictures must not be empty");
  }
};

void check_table(PyArrayObject* table) {
  const int64_t size = PyArray_ITEMSIZE(table);
  if (PyArray_NDIM(table) != 2 || PyArray_DIM(table, 1) != kLevels ||
      !PyArray_IS_C_CONTIGUOUS(table))
    throw nb::value_error("the table must be C-contiguous, of shape (channels, 256)");
  if ((size != 1 && size != 2 && size != 4 && size != 8) || PyDataType_REFCHK(PyArray_DESCR(table)))
    throw nb::value_error("the table must hold plain values of 1, 2, 4 or 8 bytes");
}

void check_out(PyArrayObject* out, PyArrayObject* table, std::initializer_list<npy_intp> shape) {
  if (PyArray_NDIM(out) != 4 || !std::equal(shape.begin(), shape.end(), PyArray_DIMS(out)) ||
      !PyArray_IS_C_CONTIGUOUS(out) || !PyArray_ISWRITEABLE(out) ||
      !PyArray_EquivTypes(PyArray_DESCR(out), PyArray_DESCR(table)))
    throw nb::value_error(
        "out must be writable and C-contiguous, with the table's dtype and the shape "
        "(pictures, the table's channels, height, width)");
}

}  // namespace

nb::object write_planes(nb::handle pictures, nb::handle table, nb::handle out) {
  const Batch batch(pictures);
  PyArrayObject* values = as_array(table);
  check_table(values);
  const int64_t planes = PyArray_DIM(values, 0), size = PyArray_ITEMSIZE(values);
  if (batch.first.channels != 1 && batch.first.channels != planes)
    throw nb::value_error("pictures must have one channel, or as many as the table");
  const std::initializer_list<npy_intp> shape{static_cast<npy_intp>(batch.pictures.size()), planes,
                                              batch.first.height, batch.first.width};
  if (!out.is_none()) check_out(as_array(out), values, shape);
  const nb::handle dtype(reinterpret_cast<PyObject*>(PyArray_DESCR(values)));
  nb::object result = out.is_none() ? empty(dtype, shape) : nb::borrow(out);
  const int64_t count = PyArray_SIZE(as_array(result));
  if (!count) return result;

  const char* levels = data_of(table);
  char* to = data_of(result);
  const Writer write = writer_for(levels, planes, size);
  std::optional<nb::gil_scoped_release> released;
  if (count >= kBytesWorthTheGil) released.emplace();
  for (Picture picture : batch.pictures) {
    for (int64_t plane = 0; plane < planes; ++plane) {
      if (plane && picture.channels > 1) picture.data += picture.channel_step;
      write(picture, levels + plane * kLevels * size, to);
      to += picture.height * picture.width * size;
    }
  }
  released.reset();
  return result;
}

}  // namespace batchline
