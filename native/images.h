// The last step for an image: from interleaved bytes into its planes of the batch.
#pragma once

#include "arrays.h"

namespace batchline {

void write_image(nb::handle pixels, nb::handle out, nb::handle mean, nb::handle std, bool flip,
                 int64_t down, int64_t right);

}  // namespace batchline
