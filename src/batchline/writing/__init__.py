"""Saving rows. pyarrow is imported only once there are some to save."""

from typing import Any

from batchline.files.formats import Path


def write(table: Any, path: Path) -> None:
    """Save rows as an uncompressed Arrow file, which `read` maps into memory.

    Rows are written a few megabytes at a time, with a progress bar on a terminal. The file appears
    whole or not at all, so `path` may be the very file that `table` was read from.

    Args:
        table: A source whose batches are dicts, such as a `Table` or a map of one. Or a batchline
            loader, whose workers then do the work: one epoch is written, in its order. Or a dict
            of columns, or anything that `Table.from_arrow` takes. Or an iterable of those with the
            same columns, which are written one after the other.
        path: Its folder must exist.

    Examples:
        >>> import tempfile
        >>> from batchline import Table, read
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     write(Table({"n": [1, 2]}).map(lambda b: {"m": -b["n"]}), f"{folder}/m.arrow")
        ...     read(f"{folder}/m.arrow")["m"].tolist()
        [-1, -2]

    Padding is not stored, but its value and side are. Tensors come back as arrays.
    """
    from batchline.writing.tables import save_rows

    save_rows(table, path)
