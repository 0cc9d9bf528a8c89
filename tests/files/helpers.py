"""What the tests of files share."""

import math

import batchline as bl


def plain(table):
    """A table's columns as lists of Python values, with None for NaN."""
    columns = {name: table[name] for name in table.column_names}
    return {
        name: _value(data if hasattr(data, "tolist") else [*data]) for name, data in columns.items()
    }


def _value(value):
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_value(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def reader(folder, default_name):
    """A function that saves text or bytes in `folder`, and returns the columns that it reads."""

    def read(content, name=default_name, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return plain(bl.read(folder / name, **options))

    return read
