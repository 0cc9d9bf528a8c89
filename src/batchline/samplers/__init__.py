"""Samplers: which rows form each batch. They know labels and lengths, never data."""
