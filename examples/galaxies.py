"""Find the galaxies in the Hubble deep field: a tiled filter, then a map over what it finds."""

import subprocess
import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import color, data

import daskrig

photo = data.hubble_deep_field()
sky = color.rgb2gray(photo)


def sharpen(block):
    """Keep what is about the size of a galaxy. The wider filter reaches 4 * 6 = 24 pixels."""
    return ndimage.gaussian_filter(block, 2) - ndimage.gaussian_filter(block, 6)


def measure(box):
    """Return the centre, radius and brightness of the source in a box."""
    light = sky[box]
    y, x = np.mgrid[box]
    centre_y, centre_x = np.average(y, weights=light), np.average(x, weights=light)
    radius = np.sqrt(np.average((y - centre_y) ** 2 + (x - centre_x) ** 2, weights=light))
    return centre_x, centre_y, radius, light.sum()


with daskrig.Cluster(progress=True) as cluster:  # this machine, or $DASKRIG_PROFILE
    filtered = cluster.tiles(sharpen, sky, size=128, halo=24)
    boxes = ndimage.find_objects(ndimage.label(filtered > 0.03)[0])
    galaxies = cluster.map(measure, boxes)

assert np.array_equal(filtered, sharpen(sky))
print("The tiled result equals the whole-image result.")

x, y, radius, brightness = np.transpose(galaxies)
figure = Figure(figsize=(10, 8.72))
axes = figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[])
axes.imshow(photo)
axes.scatter(x, y, s=(2.5 * radius + 4) ** 2, facecolors="none", edgecolors="cyan", linewidths=0.6)
figure.savefig("galaxies.png")
print(f"Found {len(galaxies)} galaxies, and circled them in galaxies.png.", flush=True)

report = ["report", cluster.run_dir, "-o", "report.html"]
subprocess.run([sys.executable, "-m", "daskrig", *report], check=True)
