"""Measure the land above 500 m in a raster on S3, on a Gateway cluster that is already running.

python gateway_raster.py BUCKET [ENDPOINT]

It writes daskrig-example/hill.tif to the bucket. ENDPOINT is for a store other than Amazon's.
"""

import sys

import boto3
import numpy as np
import rasterio
from rasterio.windows import Window

import daskrig

BUCKET, KEY = sys.argv[1], "daskrig-example/hill.tif"
ENDPOINT = sys.argv[2] if len(sys.argv) > 2 else None

y, x = np.mgrid[-512:512, -512:512]
grid = {"width": 1024, "height": 1024, "transform": rasterio.Affine(30, 0, 0, 0, -30, 0)}
with rasterio.open("hill.tif", "w", count=1, dtype="float32", tiled=True, **grid) as raster:
    raster.write(1000 * np.exp(-(x**2 + y**2) / 300**2), 1)
boto3.client("s3", endpoint_url=ENDPOINT).upload_file("hill.tif", BUCKET, KEY)


def high_ground(window):
    with rasterio.open(f"s3://{BUCKET}/{KEY}") as raster:
        return (raster.read(1, window=window) > 500).sum() * np.prod(raster.res) / 1e6


setup = [
    daskrig.Aws(endpoint=ENDPOINT),  # the driver's credentials
    daskrig.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", GDAL_HTTP_MAX_RETRY="3"),
]
windows = [Window(column, row, 512, 512) for row in (0, 512) for column in (0, 512)]

with daskrig.Cluster("gateway", reuse=True, setup=setup) as cluster:
    area = sum(cluster.map(high_ground, windows, retries=1))

print(f"{area:.1f} square km lie above 500 m.")
