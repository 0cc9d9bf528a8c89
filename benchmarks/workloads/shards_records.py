"""A shuffled epoch from an S3 server and an empty cache: 64 shards of 4,096 records of 200 bytes.

The server is SeaweedFS, behind a relay that adds 20 ms to each request; they share the machine's
cores with the contender. Each run is a new process that has imported its library, and is timed from
making the dataset to the last batch of 64. Every run is checked to give each row once. LitData and
Mosaic read their own formats, WebDataset reads tar, and Hugging Face datasets streams Parquet.
batchline has a saved index, as LitData and Mosaic do, and no workers; starting its downloader is
counted. Raw GETs fetch the same files whole, 32 at a time, and drop them. The goal is twice the
best peer or 80% of raw GETs.
"""

from typing import Any

from benchmarks.workloads._stores import RECORDS, isolated

SETTINGS = {
    "WebDataset": [{"workers": 4}],
    "LitData": [{"workers": 0, "ahead": 64}, {"workers": 2, "ahead": 32}],
    "Mosaic": [{"workers": 2}, {"workers": 4}],
    "Hugging Face datasets": [{"workers": 2}, {"workers": 4}],
}


def main(store: Any) -> None:
    from benchmarks.workloads._streaming import race_cold

    race_cold(store, "200-byte records", RECORDS, SETTINGS)


if __name__ == "__main__":
    isolated(main)
