"""The Dask scheduler that runs inside the driver, and the client of any scheduler."""
