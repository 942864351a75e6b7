"""Run setup steps on every worker before its first task, on every back end.

    driver                      scheduler                   each worker
    prepare.py  reads files     scheduler_plugin.py         agent.py      follows the plan
    driver.py   publishes  -->  keeps the plan and   -->    task_gate.py  holds tasks back
                a plan          the steps' bytes            actions.py    what each step does
    state.py    judges     <--  passes news on       <--    context.py    what to undo
    waiter.py   waits

Start with `protocol.py`, which is what the three tell each other, and then `driver.py`. The steps
that users write are the values of a setting, so they are in `_spec/steps.py`. Tasks' output rides
on the same messages: see `_forwarding`.

`pool_steps.py` says which steps each pool runs. `archives.py`, `aws.py`, `environment.py`,
`install.py` and `preloads.py` each serve one kind of step.
"""
