"""From a table to a file."""

from typing import Any

from batchline.files.formats import Path


def write(table: Any, path: Path) -> None:
    """Save `table` as an uncompressed Arrow file, which `read` maps into memory.

    Rows are written a few megabytes at a time. The file appears whole or not at all, so `path` may
    be the very file that `table` was read from.

    Args:
        table: A `Table`, a dict of columns, or anything that `Table.from_arrow` takes. Or an
            iterable of those with the same columns, which are written one after the other.
        path: Its folder must exist.

    Examples:
        >>> import tempfile
        >>> from batchline import read
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     write(({"n": [n, n]} for n in range(2)), f"{folder}/n.arrow")
        ...     read(f"{folder}/n.arrow")["n"].tolist()
        [0, 0, 1, 1]

    Columns need names. Tensors come back as arrays.
    """
    from batchline.files.exporting import arrow_tables
    from batchline.files.saving import save

    save(arrow_tables(table), path)
