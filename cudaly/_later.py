"""Empty. Its stub names types of higher layers, for the annotations of `errors.py`, which cannot import those."""
