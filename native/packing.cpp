#include "packing.h"

#include <map>

namespace batchline {

nb::object best_fit(nb::handle given, int64_t capacity) {
  const Integers sizes(given);
  nb::object out = empty(dtype_of(NPY_INT64), {sizes.size()});
  int64_t* bin_of = data_of<int64_t>(out);
  std::map<int64_t, std::vector<int64_t>> bins_by_room;  // holds no empty list
  int64_t bins = 0;
  for (int64_t i = 0; i < sizes.size(); ++i) {
    const int64_t size = sizes[i];
    if (size < 1 || size > capacity) throw nb::value_error("sizes must be from 1 to the capacity");
    int64_t room = capacity;
    if (const auto fullest = bins_by_room.lower_bound(size); fullest == bins_by_room.end()) {
      bin_of[i] = bins++;
    } else {
      room = fullest->first;
      bin_of[i] = fullest->second.back();
      fullest->second.pop_back();
      if (fullest->second.empty()) bins_by_room.erase(fullest);
    }
    if (room > size) bins_by_room[room - size].push_back(bin_of[i]);
  }
  return out;
}

}  // namespace batchline
