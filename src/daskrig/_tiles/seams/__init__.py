"""The seam check: before any tile runs, workers try the function on a few windows.

In the driver. Start at `check`
    check       for arrays and labels: what is asked, in which order, and what is advised
    values      the same for `combine`
    selection   more for a `combine` such as `max`, with its own questions
    numbers     those in a value
    trials      puts questions to workers
    windows     where they are put

On a worker
    samples     the first look at a window
    reach       how far the function reads
    questions   the smaller questions
    region      the window that each question gets, and the ways to cut and change it
    rounding    whether two results differ by more than rounding explains
"""
