"""Turning the 42,068 lines of the Penn Treebank's training text, already split, into ids.

The comprehension looks each word up in a dict and leaves lists of Python ints. `Vocabulary.encode`
does the same look-ups, and also packs the ids into a `Ragged`.
"""

import batchline as bl
from benchmarks.harness import race, record, shared


def compare(lines: list[list[str]], unknown: str | None) -> None:
    vocabulary = bl.Vocabulary.build(lines, unknown=unknown, max_size=5000 if unknown else None)
    ids = {token: number for number, token in enumerate(vocabulary.tokens)}

    def comprehension() -> list[list[int]]:
        if unknown is None:
            return [[ids[word] for word in line] for line in lines]
        other = ids[unknown]
        return [[ids.get(word, other) for word in line] for line in lines]

    assert [row.tolist() for row in vocabulary.encode(lines)] == comprehension()
    contenders = {
        "batchline": lambda: len(vocabulary.encode(lines)),
        "dict comprehension": lambda: len(comprehension()),
    }
    record(
        f"Encoding the Penn Treebank, {'with' if unknown else 'no'} unknown words",
        "µs a line",
        race(contenders),
        speedups={"dict comprehension": 1},
    )


def main() -> None:
    lines = [line.split() for line in shared("data/ptb/ptb.train.txt").read_text().splitlines()]
    compare(lines, None)
    compare(lines, "<unk>")


if __name__ == "__main__":
    main()
