"""Fit a predator-prey model by evolution, with a simulator that isn't thread-safe."""

import os
import uuid

import numpy as np

import daskrig

LIFETIME = "5s"  # for a real simulator that leaks, more like "30min"


class Simulator:
    """Like many wrapped C and Fortran codes, it keeps the state of a run in itself."""

    def __init__(self):
        self.serial = uuid.uuid4().hex

    def run(self, birth, death, step=0.005):
        self.prey, self.predators, census = 2.0, 1.0, []
        for _ in range(10):
            for _ in range(80):
                self.prey += step * self.prey * (birth - self.predators)
                self.predators += step * self.predators * (self.prey - death)
            census.append(self.prey)
        return np.array(census)


observed = Simulator().run(birth=1.1, death=0.7)


def misfit(rates):
    simulator = daskrig.preloaded("simulator")
    error = np.mean((simulator.run(*rates) - observed) ** 2)
    return error, (os.getpid(), simulator.serial)


rng = np.random.default_rng(0)
population = rng.uniform(0.2, 2.0, (32, 2))
simulators = set()

# With one thread in each worker, no simulator ever has two runs at once.
setup = [daskrig.Preload("simulator", Simulator)]
with daskrig.Cluster(workers=2, threads=1, lifetime=LIFETIME, setup=setup) as cluster:
    for generation in range(12):
        errors, used = zip(*cluster.map(misfit, population, timeout="1m"), strict=True)
        simulators.update(used)
        parents = population[np.argsort(errors)[:8]]
        children = rng.choice(parents, 24) + rng.normal(0, 0.3 * 0.7**generation, (24, 2))
        population = np.vstack([parents, children.clip(0.1, 3)])

birth, death = parents[0]
print(f"Birth rate {birth:.3f}, death rate {death:.3f}, from {len(simulators)} simulators.")
