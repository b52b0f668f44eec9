"""Copies and fills. `host_copy` uploads and downloads, and `device_copy` stays on the GPUs.

Both end in `contiguous` for one run of bytes. For other layouts, `plan` splits a copy into driver calls, and `strided`
launches a kernel where those would be slow.
"""
