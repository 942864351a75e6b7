"""What `daskrig report` makes of a run's `RunHistory`. Start with `report.py`.

    findings  how the run went, and each thing that went wrong
    usage     what was booked, and what was used
    advice    what to ask for next time
    charts    the shapes that `report.html` draws
    export    the items as CSV or JSON

All but `report.py` and `export.py` are pure functions of the `RunHistory`.
"""
