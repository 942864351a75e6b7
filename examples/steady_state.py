"""Find the best shape for five atoms, submitting a new candidate as each one returns.

python steady_state.py [SCHEDULER_FILE]
"""

import logging
import sys
from concurrent.futures import FIRST_COMPLETED, wait

import numpy as np
from distributed import get_worker

import daskrig

ATOMS, IN_FLIGHT, BUDGET = 5, 4, 40
logging.basicConfig(filename="search.log", format="%(asctime)s %(message)s")
log = logging.getLogger("search")
log.setLevel(logging.INFO)


def relax(atoms):
    """Slide downhill in the Lennard-Jones potential."""
    for _ in range(300):
        apart = atoms[:, None] - atoms
        squared = (apart**2).sum(axis=2) + np.diag([np.inf] * ATOMS)
        force = (apart * (48 / squared**7 - 24 / squared**4)[..., None]).sum(axis=1)
        atoms = atoms + (0.003 * force).clip(-0.05, 0.05)
    return 2 * (squared**-6 - squared**-3).sum(), atoms, get_worker().name


rng = np.random.default_rng(0)
lowest, best = np.inf, rng.normal(0, 0.6, (ATOMS, 3))
running, submitted = {}, 0

where = {"scheduler_file": sys.argv[1]} if len(sys.argv) > 1 else {"workers": 2}
with daskrig.Cluster(**where) as cluster:
    while running or submitted < BUDGET:
        while len(running) < IN_FLIGHT and submitted < BUDGET:
            running[cluster.submit(relax, best + rng.normal(0, 0.3, best.shape))] = submitted
            log.info("submitted %d", submitted)
            submitted += 1
        future = wait(running, return_when=FIRST_COMPLETED).done.pop()
        energy, atoms, worker = future.result()
        log.info("candidate %d has energy %.4f, on %s", running.pop(future), energy, worker)
        if energy < lowest:
            lowest, best = energy, atoms

print(f"The lowest energy is {lowest:.4f}. search.log says where each candidate ran.")
