"""Start or pick a Dask Gateway cluster, then attach to it.

Start with `backend.py`. `server.py` talks to the gateway, and `options.py` checks the options.
"""
