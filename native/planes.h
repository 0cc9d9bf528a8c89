// The last step for images: through a table of 256 values a channel, into the planes of a batch.
#pragma once

#include "arrays.h"

namespace batchline {

nb::object write_planes(nb::handle pictures, nb::handle table, nb::handle out);

}  // namespace batchline
