"""Run a function over the tiles of arrays that may be larger than memory.

Start at `run`, which takes one call of `Cluster.tiles` from its arguments to its result. It sets
up a `call`, and hands it to one of three: `filling` for arrays, `combining`, or `labelling`.

What an array is
    description     its values, gaps, axes and place: readers give one, and writers take one
    cf              the CF conventions, which NetCDF, Zarr and xarray share
    place           between a CRS with a transform, and coordinates with a grid mapping
    inheritance     what a result keeps of its sources' descriptions
    scaling         the same in larger or smaller pixels
    gaps            which value marks the missing pixels of a result
    source, output  the two interfaces that each module of `formats` fills in
    choices         the public `Output`
    paths, opening  from what the caller passed, to sources and outputs

Before any tile runs
    axes, sizing, grid   which axes are cut, and where
    alignment            do several sources lie on the same pixels?
    where                which tiles are computed
    windows              where the function is tried
    seams, trials        does tiling change the result? `trials` is the workers' side
    region               the window on which a trial works
    rounding             whether two results differ by more than rounding explains

While tiles run
    sender          hands tiles to the dispatcher, with the blocks that workers can't read
    work, results   on a worker: read, call the function, check, crop and write
    boundary        fills a halo beyond the array's edge
    labels          cuts objects into pieces, and joins those across tiles
    cache           decodes each chunk once
    pickling, shared_memory   how readers and blocks reach workers

Keeping the results
    assembly           takes finished tiles, and publishes the outputs
    records            holds what tiles return that is no array
    staging            the folder in which an output is built, and the locks
    resume, identity   what a checkpoint holds, and how it knows its sources again
"""
