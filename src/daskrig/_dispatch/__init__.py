"""Send a call's items to workers in batches, and bring the results back.

    the caller's thread            daskrig-dispatcher               daskrig-dask
    -------------------            ------------------               ------------
    dispatcher: begins a call
    call, reading: pickle  --add-> loop: feeds the planner  -send-> transport: one Dask task
      the items                      planner: cuts batches            for each batch
    call: hands results on <-inbox-  item_tracker, blame    <-report-

Start at `call` for what a user sees, or `planner` for what is decided. The planner, with
`batch_size`, `backlog`, `worker_table`, `item_tracker` and `blame`, has no I/O and no clock;
`state` is what it knows. `work` is all that the first two threads share. `executor` makes futures
of the same parts, and settles them on `daskrig-futures`.
"""
