"""What runs on the workers' machines. From `runner.py` down, it needs only what Dask needs.

    __main__.py            the entry point of a job
      remote_host.py       under ssh or srun: a parent that gives the launcher a private folder
      launcher.py          imports Dask once, then forks, replaces and reports on workers
        driver_connection.py   a process beside it, which holds its connection to the driver
        fork.py, monitor.py    start one worker; enforce its limits and explain its death
        child.py               the life of one worker process
          rest.py              lets Dask sleep while it has no task
          output.py            what subprocesses and C libraries write
          deadline.py          `time_left`
          runner.py            takes batches from drivers, inside Dask tasks
            batch.py           puts a batch's function in place, and answers recalls
              item_loop.py     runs its items, and notes each in `marker.py`
              leaks.py         says when what they left behind has filled the worker
              graphs.py        keeps the Dask graphs of items on their own thread
              folding.py       combines a reduction's results
              exceptions.py    carries an item's exception to the driver
              payloads.py, spool.py   large functions and batches; large results

Start with `launcher.py` for processes, or `batch.py` for items. `protocol.py` is what the driver
tells a launcher, and `batch_protocol.py` what it tells a worker. `node_folder.py` is shared by a
node's workers, `network.py` has addresses and TLS, `probe.py` describes a node for the doctor,
and `packing.py` keeps a stored name.
"""
