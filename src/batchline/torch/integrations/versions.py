"""Which releases of the trainers batchline works with."""

import re
import sys
from operator import attrgetter
from typing import NamedTuple


class Library(NamedTuple):
    """A trainer's package, with the oldest and the newest release that it is tested with."""

    name: str
    oldest: tuple[int, int]
    newest: tuple[int, int]

    def require(self, owner: object = None, *names: str) -> None:
        """Raise an ImportError if the imported release is too old, or `owner` lacks one of `names`.

        A release that is newer than the newest passes, as long as it has the names.
        """
        installed = sys.modules[self.name].__version__
        if tuple(map(int, re.findall(r"\d+", installed)[:2])) < self.oldest:
            raise self.refusal("is too old")
        for name in names:
            try:
                attrgetter(name)(owner)
            except AttributeError:
                raise self.refusal(f"has no {name}, which batchline relies on") from None

    def refusal(self, reason: str) -> ImportError:
        major, minor = self.newest
        oldest = ".".join(map(str, self.oldest))
        package = self.name.replace("lightning_fabric", "pytorch_lightning")  # which ships it
        return ImportError(
            f"{self.name} {sys.modules[self.name].__version__} {reason}. batchline supports "
            f"{self.name} {oldest} to {major}.{minor}: "
            f"pip install '{package}>={oldest},<{major}.{minor + 1}'",
            name=self.name,
        )


ACCELERATE = Library("accelerate", (1, 10), (1, 16))
TRANSFORMERS = Library("transformers", (4, 57), (5, 27))
LIGHTNING = {
    name: Library(name, (2, 5), (2, 6))
    for name in ("lightning", "pytorch_lightning", "lightning_fabric")
}
