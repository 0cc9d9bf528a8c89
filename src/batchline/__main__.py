"""`python -m batchline`, which is the `batchline` command."""

import sys

from batchline.cli import main

sys.exit(main())
