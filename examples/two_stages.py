"""Read handwritten digits in two stages: prepare them on ordinary workers, classify on a pool.

The data ship with scikit-learn. They are the test set of "Optical Recognition of Handwritten
Digits", by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository.
"""

import operator

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import daskrig

digits = load_digits()
TRAINING, BATCH = 897, 100  # images


def straighten(image):
    """Take out the writer's slant, and centre the ink."""
    places = np.indices(image.shape).reshape(2, -1)
    centre = np.average(places, axis=1, weights=image.ravel())
    spread = np.cov(places, aweights=image.ravel())
    shear = np.array([[1, 0], [spread[0, 1] / spread[0, 0], 1]])
    return ndimage.affine_transform(image, shear, centre - shear @ [3.5, 3.5], order=1)


def prepare(images):
    return np.array([straighten(image).ravel() for image in images])


def classify(features, truth):
    """Count the images by their true digit, and by what the model takes them for."""
    counts = np.zeros((10, 10), int)
    np.add.at(counts, (truth, daskrig.preloaded("model").predict(features)), 1)
    return counts


def train():
    return SVC(C=10).fit(prepare(digits.images[:TRAINING]), digits.target[:TRAINING])


# A profile adds what the site needs, such as `pools: {model: {queue: gpu, gpus: 1}}`.
pools = {"model": {"workers": "0-1", "setup": [daskrig.Preload("model", train)]}}
batches = [slice(start, start + BATCH) for start in range(TRAINING, len(digits.images), BATCH)]

with daskrig.Cluster(workers=2, pools=pools) as cluster:  # this machine, or $DASKRIG_PROFILE
    with_model = cluster.executor(pool="model")
    counts = []
    for batch in batches:
        features = cluster.submit(prepare, digits.images[batch])
        counts.append(with_model.submit(classify, features, digits.target[batch]))
    # Meanwhile, the ordinary workers add up the ink of each pixel.
    ink = cluster.reduce(straighten, digits.images, combine=operator.add)
    confusion = cluster.submit(sum, counts).result()

mistakes = confusion - np.diag(confusion.diagonal())
true, taken = np.unravel_index(mistakes.argmax(), mistakes.shape)
print(f"Read {confusion.trace()} of {confusion.sum()} digits correctly.")
print(f"The commonest mistake is to take {true} for {taken}.")
print(f"The middle four columns hold {ink[:, 2:6].sum() / ink.sum():.0%} of the ink.")
