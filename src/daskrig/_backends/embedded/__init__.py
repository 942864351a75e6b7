"""The Dask scheduler that runs inside the driver.

Start with `scheduler.py`. `addresses.py` chooses where it listens, and `keys.py` makes its TLS key.
"""
