"""Executors: where batches are made. They know neither data nor epochs."""
