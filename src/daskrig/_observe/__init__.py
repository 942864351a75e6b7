"""Showing and recording a run. It only listens to the bus: nothing here steers the work.

Start with `observer.py`, the one class that `Cluster` knows.

    observer   hears each event, and owns the threads
    record/    the files in the run's folder, written and read back
    progress/  bars and lines, while the run goes on
    report/    what `daskrig report` makes of a record
    logs       what `daskrig logs` reads
    messages   a run's state in words, and users' text made safe to print
"""
