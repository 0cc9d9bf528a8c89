"""The orders that keep reading local: shuffling by blocks, and mixing sources by weight.

Saved states rely on which row each of them puts at each position. That may never change.
"""
