"""The driver's entry points, such as `cuStreamWaitEvent`, with a module for each topic.

Importing a module registers its handlers, and `dispatch.py` routes each call to one.
"""

from cudaly.sim._api import (
    contexts,
    copies,
    devices,
    events,
    functions,
    graphs,
    launches,
    limits,
    managed,
    memory,
    modules,
    pointers,
    pools,
    startup,
    streams,
    tensor_maps,
    user_objects,
    values,
    virtual,
)
from cudaly.sim._api.entry import HANDLERS

__all__ = [
    "HANDLERS",
    "contexts",
    "copies",
    "devices",
    "events",
    "functions",
    "graphs",
    "launches",
    "limits",
    "managed",
    "memory",
    "modules",
    "pointers",
    "pools",
    "startup",
    "streams",
    "tensor_maps",
    "user_objects",
    "values",
    "virtual",
]
