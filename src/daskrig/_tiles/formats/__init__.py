"""A reader and a writer for each kind of storage. Each imports its library only when it is used.

A reader gives a `Source` with a `Description`, and a writer takes a result's `Description`. No
module knows where its data came from or goes to. Start at `source`, `output` and then `npy`.

What all share
    source, output   the two interfaces
    opening          from what the caller passed, to sources and outputs
    decoding         real values from packed ones
    pickling         how a reader reaches workers
    staging          the folder in which an output is built, and the locks

The formats
    arrays, lazy                 NumPy and whatever slices like it; Dask and netCDF4
    data_arrays                  xarray, with `stale_place` for what slicing leaves behind
    npy                          also the stage of the formats that a kill would ruin
    raster_source, tiff_output   TIFF and GDAL's other rasters, through rasterio
    stack_source, stack_output   TIFFs of many pages, through tifffile
    hdf5_source, hdf5_output     HDF5 and NetCDF-4
    zarr_source, zarr_output     with `zarr_stores` to find arrays, `zarr_writer` to fill them,
                                 `zarr_group` to add coordinates, and `zarr_publish` to swap them
"""
