"""The process that runs a pool. `core.py` decides, without I/O or a clock, and `server.py` acts for it."""
