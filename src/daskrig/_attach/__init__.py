"""Use a cluster that runs elsewhere: one that `daskrig up` keeps, or any Dask cluster.

    attached driver            scheduler                    nanny              worker
    backend.py                 event_proxy.py
    proxy_connection.py  <-->    embedded_proxy.py (ours)
    state.py                     external_proxy.py (any)
                                 external_worker.py   <-->  nanny_monitor.py   worker_guard.py

A proxy in the scheduler sends the driver the same events that a back end of its own would emit.
Where daskrig started the cluster, they come from its bus. An *external* cluster has no launchers,
so the proxy has each nanny do a launcher's job. `code_bundle.py` and `bootstrap.py` take daskrig's
code there.

Start with `backend.py`. `handshake.py` explains a wrong address, `names.py` finds a cluster by its
name, and `gateway/` starts one through Dask Gateway before it attaches.
"""
