"""Send a call's items to workers in batches, and bring the results back.

    the caller's thread              daskrig-dispatcher, an event loop                 a worker
    -------------------              ---------------------------------                 --------
    dispatcher: begins a call        loop: feeds the planner, and obeys it
    call, reading: pickle   --add->    planner: cuts batches
      the items                        transport: sends large payloads ahead
    call: hands results on  <-inbox-   channel: one worker's connection and tasks  <-> runner

Start at `call` for what a user sees, or `planner` for what is decided. The planner, with
`batch_size`, `backlog`, `worker_table`, `item_tracker` and `blame`, has no I/O and no clock;
`state` is what it knows. The two threads meet in `work`. `demand` tells the bus what the
planner needs, and `worker_registry` knows the workers for the caller's thread.
`options`, `outcome`, `unpacking` and `failures` are what the user passes and gets. `next_job` is
for a submitted run.

Two things are built on those parts. `future_table`, behind each `executor`, makes futures, which
`chains` lets wait for each other, and `settler` and `callbacks` give them their results.
`reduction` combines results in a fixed tree, `associativity` tries its `combine`, and
`kept_parts` is its checkpoint.
"""
