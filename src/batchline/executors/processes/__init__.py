"""Workers as processes. Messages travel through sockets, and large arrays through shared memory.

Windows cannot pass that memory's descriptor along, so there the arrays take the sockets too.
"""

from batchline.executors.processes.pool import Processes

__all__ = ["Processes"]
