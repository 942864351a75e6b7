"""Keep the wanted number of workers running, wherever daskrig starts them.

    thread daskrig-jobs        Dask's event loop                       each job
    Provider             <-->  JobController  <-->  Supervisor         Launcher
    submit, poll, cancel             ^                                    ^
                                     +------- orders and events ----------+

Start with `state_machine.py`, whose `Supervisor` decides everything and does no I/O. It keeps its
jobs in `job_table.py`, asks `scaling.py` how many to have and `backoff.py` when to ask again, and
answers with `commands.py` and `messages.py`. `controller.py` carries the commands out, through the
interface in `provider.py`. `dask_tasks.py` measures the work that comes through Dask's client.
`waste.py` bounds the jobs that finish no item.
`backend.py` wires it together, once for each pool.
"""
