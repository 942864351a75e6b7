"""Tune a classifier with scikit-learn, and fit a spectral line with SciPy, on one cluster."""

import joblib
import numpy as np
from scipy.optimize import differential_evolution
from sklearn.datasets import make_moons
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import daskrig

points, labels = make_moons(400, noise=0.2, random_state=0)
search = GridSearchCV(SVC(), {"C": [0.1, 1, 10], "gamma": [0.1, 1]}, cv=3, n_jobs=-1)

wavelengths = np.linspace(650, 662, 200)


def line(centre, width):
    return np.exp(-0.5 * ((wavelengths - centre) / width) ** 2)


spectrum = line(656.3, 0.8) + np.random.default_rng(0).normal(0, 0.02, wavelengths.size)


def misfit(parameters):
    return ((line(*parameters) - spectrum) ** 2).sum()


with daskrig.Cluster(workers=2) as cluster:
    cluster.wait()  # joblib gives up after 10 s without a worker
    with joblib.parallel_config(backend="dask"):
        search.fit(points, labels)

    bounds = [(650, 662), (0.1, 3)]
    fit = differential_evolution(misfit, bounds, workers=cluster.map, updating="deferred", seed=0)

print(f"The best classifier has {search.best_params_}, and scores {search.best_score_:.3f}.")
print(f"The line is at {fit.x[0]:.2f} nm, and {fit.x[1]:.2f} nm wide.")
