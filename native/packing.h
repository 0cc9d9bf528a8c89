// Fitting pieces into bins of one size, with little room left over.
#pragma once

#include "arrays.h"

namespace batchline {

// The bin of each piece, when each in turn goes into the fullest bin that can still take it.
// A saved loader state counts these bins: the result must never change.
nb::object best_fit(nb::handle sizes, int64_t capacity);

}  // namespace batchline
