"""Device arrays between processes on one machine, with no copy through the host.

`publish` shares one finished array, and `channel` a stream of them. Start the children with `multiprocessing`'s
"spawn" or "forkserver" method, and pass them what these return as arguments.
"""

from cudaly._ipc.channel import Receiver, Sender, channel
from cudaly._ipc.shared import Shared, publish
from cudaly.errors import ProcessLostError

__all__ = ["publish", "channel", "Shared", "Sender", "Receiver", "ProcessLostError"]
