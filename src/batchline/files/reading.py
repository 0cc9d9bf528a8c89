"""From files to a table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from batchline.files.base import Options
from batchline.files.formats import Path
from batchline.sources.table import Table


def read(
    path: Path | Iterable[Path],
    *,
    columns: Sequence[str] | None = None,
    types: Any = None,
    missing: Any = (),
    fill: Mapping[str, Any] | None = None,
    ragged: Mapping[str, Mapping[str, Any]] | None = None,
    names: Sequence[str] | None = None,
    format: str | None = None,
    field: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    quoted: bool | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    empty_rows: bool | None = None,
) -> Table:
    """A table of the rows in CSV, TSV, JSON, CoNLL, plain text, Parquet or Arrow files.

    Text may be compressed with gzip, zstd or bzip2. Its encoding, delimiter, header and types are
    detected, and a file that could be read in two ways raises a ValueError that names the line and
    the option to settle it.

    Args:
        path: A path, a glob pattern, or a list of them. The files must have the same columns.
            Or a folder that Spark, Hive, pyarrow or Hugging Face's `save_to_disk` wrote.
        columns: The columns to keep, in this order.
        types: A type for every column, or a dict of them by column: `str`, `int`, `float`, `bool`,
            a NumPy dtype, `list[int]`, a pyarrow type, a time format such as `"%d/%m/%Y"`, or
            `object` for what `json.loads` gives.
        missing: Words that stand for no value, or a dict of them by column. Without it, `NA` and
            `null` are text.
        fill: By column, what replaces a missing value. Without it, missing text batches as None,
            and a missing number as NaN in a column of floats.
        ragged: By list column, a dict of `Ragged`'s `pad_value`, `dtype`, `max_length` and `side`.
        names: The names of the columns, for a file that has no header.
        format: "csv", "tsv", "json", "jsonl", "conll", "conllu", "text", "parquet" or "arrow", if
            the name does not tell.
        field: In a JSON document, the key that holds the array of records.
        encoding: A codec's name. Without it, what is not Unicode is guessed, with a warning.
        delimiter: What stands between fields, or `r"\\s+"` for any run of spaces and tabs.
        decimal: The decimal mark, "." or ",". The other then separates thousands.
        quoted: Whether quotes enclose fields, or are plain text.
        header: True takes the first row for a header, whatever it looks like. `names` replace it.
        skip_rows: How many lines stand above the header.
        empty_rows: Whether a row of empty cells is a row of missing values. By default it is left
            out, with a warning if it may have been one.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "a.csv").write_text("id;score\\n007;1,5\\n008;\\n")
        ...     read(f"{folder}/*.csv").take([0, 1])
        {'id': ['007', '008'], 'score': array([1.5, nan])}

    Uncompressed Arrow files are mapped, at any size. Everything else is read into memory, so
    convert what does not fit with `batchline convert`.
    """
    given = {name: value for name, value in locals().items() if name not in ("path", "ragged")}
    import pyarrow as pa

    from batchline.files.scanning import Scan
    from batchline.sources.arrow import table_columns

    scan = Scan.of_paths(path, Options(**given))
    scan.reader.bounded, scan.reader.ragged = False, ragged or {}
    table = pa.concat_tables(scan.run(list))
    mapped = [file.mapping for file in scan.files if file.mapping is not None]
    return Table(table_columns(table, mapped, ragged))
