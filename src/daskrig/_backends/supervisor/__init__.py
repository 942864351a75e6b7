"""Keep the wanted number of workers running, wherever daskrig starts them.

    thread daskrig-jobs        Dask's event loop                       each job
    Provider             <-->  JobController  <-->  Supervisor         Launcher
    submit, poll, cancel             ^                                    ^
                                     +------- orders and events ----------+

Start with `state_machine.py`, whose `Supervisor` decides everything and does no I/O.

    job_table.py    its jobs and their workers, and which of them to let go
    scaling.py      how many to have
    failures.py     when failing jobs slow it down, or halt it
    backoff.py      when to ask the scheduler again
    commands.py     what it answers with
    messages.py     what the user is told
    controller.py   carries the commands out, through the interface in `provider.py`
    dask_tasks.py   measures the work that comes through Dask's client
    backend.py      wires it together, once for each pool
"""
