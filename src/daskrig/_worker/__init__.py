"""What runs on the workers' machines. It needs only the standard library and Dask's own needs.

    __main__.py            the entry point of a job
      remote_host.py       under ssh or srun: a parent that gives the launcher a private folder
      launcher.py          imports Dask once, then forks, replaces and reports on workers
        driver_connection.py   a process beside it, which holds its connection to the driver
        fork.py, monitor.py    start one worker; enforce its limits and explain its death
        child.py               the life of one worker process
          inbox.py             takes batches from drivers, inside Dask tasks
            rest.py, deadline.py   sleep while Dask has no task; `time_left`
          batch.py           runs items, and notes each in `marker.py`
              graphs.py        keeps the Dask graphs of items on their own thread
              folding.py       combines a reduction's results
              spool.py         puts large results in shared memory
          output.py            what subprocesses and C libraries write
          deadline.py          `time_left`

Start with `launcher.py` for processes, or `batch.py` for items. `protocol.py` is what the driver
tells a launcher.
"""
