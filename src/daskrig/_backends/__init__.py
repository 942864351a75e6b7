"""Back ends: each ends in a Dask scheduler with workers, and reports on them through events."""
