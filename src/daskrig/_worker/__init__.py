"""What runs on the workers' machines. It needs only the standard library and Dask's own needs."""
