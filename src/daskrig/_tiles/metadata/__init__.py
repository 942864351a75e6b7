"""What an array is apart from its values. Start at `description`.

description   its gaps, axes and place: readers give one, and writers take one
gaps          which value marks the missing pixels of a result
cf            the CF conventions, which NetCDF, Zarr and xarray share
coordinates   which of them a new array needs in a file that holds others
place         between a CRS with a transform, and coordinates with a grid mapping
scaling       the same ground in larger or smaller pixels
"""
