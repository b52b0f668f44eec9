"""Device arrays between processes.

The memory is virtual memory that a file descriptor keeps alive (`memory.py`), so it outlives whichever process ends
first. A channel passes the numbers of its slots between processes (`link.py`). Everything reaches a child as
descriptors that it inherits (`inheritance.py`), so nothing listens on an address, and the system frees what is left.
"""
