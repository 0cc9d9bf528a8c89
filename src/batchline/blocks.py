"""The contract of data that is fetched a block at a time: what an order may know and ask of it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

from batchline.kernels import Indices


class StorageError(OSError):
    """Stored data has changed, is short or missing, or cannot be fetched or kept.

    No sample is to blame, so `on_error="skip"` does not skip it.
    """


class Transfers(NamedTuple):
    """What fetching blocks has cost.

    Attributes:
        bytes: Fetched from where the data is stored.
        blocks: How many were fetched.
        refetches: How many of those had been fetched before, and were evicted or damaged since.
        retries: Requests that were made again after a fault.
        waits: How often a read had to wait for its block.
        wait_seconds: For how long, in all.
    """

    bytes: int = 0
    blocks: int = 0
    refetches: int = 0
    retries: int = 0
    waits: int = 0
    wait_seconds: float = 0.0


class Blocks(ABC):
    """How a source's rows lie in blocks. A source's `_blocks()` gives one, or None.

    All columns of one dataset give the same object. Reading a row must work whether or not its
    block was expected.

    Attributes:
        counts: The rows in each block, which may be 0. Rows are numbered block after block.
        sizes: The bytes that each takes in the cache, or a fair guess. 0 if it is read in place.
            The order does not depend on them.
        stored_sizes: The bytes of each where it is stored, with all its columns. The order depends
            on them, so they follow from the files alone.
        digest: Of the files' relative names and sizes, and of `counts`. A state must match it, so
            it is the same for a copy of the data elsewhere, and in every release.
        cache: Equal for blocks that share a cache, such as its folder.
    """

    counts: Indices
    sizes: Indices
    stored_sizes: Indices
    digest: str
    cache: Hashable = None

    @abstractmethod
    def expect(self, numbers: Indices) -> None:
        """These blocks will soon be read on this machine, earliest first. Returns at once.

        Calls add up. Some of the blocks may be cached already, or on their way. A fault is not
        raised here, but by the read that needs the block.
        """

    @abstractmethod
    def check_room(self, needed: int) -> None:
        """Raise a ValueError that says what to do, unless the cache may hold `needed` bytes."""

    @abstractmethod
    def transfers(self) -> Transfers:
        """The running totals of this process, with what it has had fetched ahead.

        It is called for each batch, so it is cheap. The loader takes differences, and adds up its
        workers'.
        """
