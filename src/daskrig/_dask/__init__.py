"""Every private name of Dask that daskrig uses, and Dask's event loop and client in the driver.

internals.py   each use of a private name, behind a function of ours; start here
check.py       the list of those names, which every process checks before it uses one
clients.py     the driver's event loop, and opening and closing its client
messages.py    pickled messages of our own, over one of Dask's connections
periodic.py    stopping a worker's periodic callbacks
handover.py    a worker leaves without losing Dask's results
versions.py    cheaper reading and comparing of versions
config.py      Dask's configuration
"""

from daskrig._dask.check import check_modules

check_modules()  # here, because the modules of this package import private names
