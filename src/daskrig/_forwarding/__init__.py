"""Show in the driver what tasks print, log and warn.

    capture.py   on each worker: hooks the streams, logging and warnings, and limits the rate
    sender.py    on each worker: decides when to send what was captured
    printer.py   in the driver: replays it all through the user's streams, handlers and filters

`_worker/output.py` adds what subprocesses and C libraries write.
The worker's setup agent carries the entries from one to the other. Start with `capture.py`.
"""
