"""Jobs on batch schedulers.

dialect.py, dialects/   build one scheduler's commands and read its output; start here
script.py               the job script
scheduler.py            runs a dialect's commands
provider.py             what the supervisor calls: arrays, submit limits, lost answers
ledger.py, watchdog.py  cancel the jobs of a driver that has died
refusals.py             tell which settings a rejection is about
site.py                 the queues, accounts and limits that a dialect finds
backend.py              wires it together
"""
