"""Images, decoded straight into the batch."""

from batchline.sources.images.source import Images

__all__ = ["Images"]
