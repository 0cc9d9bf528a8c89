"""Workers as processes. Messages travel through sockets, and large arrays through shared memory."""

from batchline.executors.processes.pool import Processes

__all__ = ["Processes"]
