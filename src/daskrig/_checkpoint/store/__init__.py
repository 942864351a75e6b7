"""A checkpoint's folder on disk.

Start at `Store` in `folder`, which ties the others together.

    records    the file of results
    manifest   what those came from
    lock       keeps a second call out
    files      the files' names, and who may write to them
    parts      a reduction's combined results
    growth     tells `daskrig submit` whether a driver got any further
"""
