"""Dask's private names, and its event loop and client in the driver."""
