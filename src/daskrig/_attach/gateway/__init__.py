"""Start or pick a Dask Gateway cluster."""
