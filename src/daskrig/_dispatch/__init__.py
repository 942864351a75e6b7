"""Send a call's items to workers in batches, and bring the results back.

    the caller's thread            daskrig-dispatcher               daskrig-dask
    -------------------            ------------------               ------------
    dispatcher: begins a call
    call, reading: pickle  --add-> loop: feeds the planner  -send-> transport: large payloads
      the items                      planner: cuts batches          channel: one worker's
    call: hands results on <-inbox-  item_tracker, blame    <-report-   connection and tasks

Start at `call` for what a user sees, or `planner` for what is decided. The planner, with
`batch_size`, `backlog`, `worker_table`, `item_tracker` and `blame`, has no I/O and no clock;
`state` is what it knows. The first two threads meet in `work`. `demand` tells the bus what the
planner needs, and `worker_registry` knows the workers for the caller's thread. `options`, `outcome`
and `failures` are what the user passes and gets.

Two things are built on those parts. `future_table`, behind each `executor`, makes futures, which
`chains` lets wait for each other, and `settler` gives them their results. `reduction` combines
results in a fixed tree, and `kept_parts` is its checkpoint.
"""
