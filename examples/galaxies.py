"""Find the galaxies in the Hubble deep field: filter, label and count in tiles, then measure."""

import operator
import subprocess
import sys
from collections import Counter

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


def detect(block):
    """Number the bright patches. daskrig joins those that cross tiles."""
    return ndimage.label(block > 0.03)[0]


def count_pixels(block):
    return Counter(block[block > 0].tolist())


def measure(box):
    """Return the centre, radius and brightness of the source in a box."""
    light = sky[box]
    y, x = np.mgrid[box]
    centre_y, centre_x = np.average(y, weights=light), np.average(x, weights=light)
    radius = np.sqrt(np.average((y - centre_y) ** 2 + (x - centre_x) ** 2, weights=light))
    return centre_x, centre_y, radius, light.sum()


with daskrig.Cluster(progress=True) as cluster:  # this machine, or $DASKRIG_PROFILE
    filtered = cluster.tiles(sharpen, sky, size=128, halo=24)
    labels = cluster.tiles(detect, filtered, size=128, halo=1, labels=True)
    areas = cluster.tiles(count_pixels, labels, size=128, combine=operator.add)
    galaxies = cluster.map(measure, ndimage.find_objects(labels))

whole = sharpen(sky)
assert np.array_equal(filtered, whole)
assert np.array_equal(labels, detect(whole))
assert areas == count_pixels(detect(whole))
print("The tiled result equals the whole-image result.")

x, y, radius, brightness = np.transpose(galaxies)
figure = Figure(figsize=(10, 8.72))
axes = figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[])
axes.imshow(photo)
axes.scatter(x, y, s=(2.5 * radius + 4) ** 2, facecolors="none", edgecolors="cyan", linewidths=0.6)
figure.savefig("galaxies.png")
print(f"Found {len(areas)} galaxies, the largest of {max(areas.values()):,} pixels.")
print("They are circled in galaxies.png.", flush=True)

report = ["report", cluster.run_dir, "-o", "report.html"]
subprocess.run([sys.executable, "-m", "daskrig", *report], check=True)
