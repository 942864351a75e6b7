"""Run a function over the tiles of arrays that may be larger than memory.

Start at `run`, which takes one call of `Cluster.tiles` from its arguments to its result. Each line
imports only from those below it.

    run
    filling, combining, labelling   the three kinds of call: arrays, `combine=` and `labels=True`
    call, sender                    what they share: running tiles and trials on the dispatcher
    assembly/                       takes finished tiles, notes them in a checkpoint, and publishes
    seams/                          would tiling change the result?
    planning/                       reads the arguments, and chooses the tiles and their order
    worker/                         on a worker: read, call the function, crop and write
    labels/                         cuts objects into pieces, and joins those across tiles
    formats/                        a reader and a writer for each kind of storage
    metadata/                       an array's gaps, axes and place, whatever its format
    results, choices, paths         what a function returns; the public `Output`; paths as typed
    grid, axes                      the public `Tile`, and arithmetic on windows

This package is imported while the workers wait for their first tile, so it imports a format's
library only to use it. What workers import needs only NumPy and Dask, as on an attached cluster.
"""
