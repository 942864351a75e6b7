"""A reader and a writer for each kind of storage. Each imports its library only when it is used.

A reader gives a `Source` with a `Description`, and a writer takes a result's `Description`. No
module knows where its data came from or goes to. `npy` is the shortest: start there.

    arrays, lazy                NumPy and whatever slices like it; Dask and xarray
    npy                         also the stage of the formats that a kill would ruin
    raster_source, tiff_stack   TIFF and GDAL's other rasters, through rasterio or tifffile
    tiff_output
    hdf5_source, hdf5_output    HDF5 and NetCDF-4
    zarr_source, zarr_output    with `zarr_stores` to find arrays, and `zarr_publish` to swap them
"""
