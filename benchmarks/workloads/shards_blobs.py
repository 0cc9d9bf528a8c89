"""As `shards_records`, for 64 shards of 128 blobs of 40 kB."""

from typing import Any

from benchmarks.workloads._stores import BLOBS, isolated

SETTINGS = {
    "WebDataset": [{"workers": 2}, {"workers": 8}],
    "LitData": [
        {"workers": 0, "ahead": 16},
        {"workers": 0, "ahead": 64},
        {"workers": 2, "ahead": 32},
    ],
    "Mosaic": [{"workers": 0}, {"workers": 2}, {"workers": 8}],
    "Hugging Face datasets": [{"workers": 0}, {"workers": 4}],
}


def main(store: Any) -> None:
    from benchmarks.workloads._streaming import race_cold

    race_cold(store, "40 kB blobs", BLOBS, SETTINGS)


if __name__ == "__main__":
    isolated(main)
