"""The `ssh` and `allocation` back ends: each job is a command that runs a launcher on a host.

ssh.py, allocation.py   find the hosts, and say how to run a command on one
provider.py             what the supervisor calls; start here
placement.py            decides which host gets a job
session.py              one `ssh` or `srun` process. `_worker/remote_host.py` is its other end
messages.py             what the user is told when hosts fail
backend.py              wires it together
"""
