"""The setup steps that users write, as plain data. `_setup` carries them out.

steps.py      the classes; start here. They read no file or variable until a cluster takes them
profile.py    a step as a profile writes it
preloads.py   the objects that `Preload` has built in this process, for `preloaded`
"""

from daskrig._steps.preloads import preloaded
from daskrig._steps.profile import from_data
from daskrig._steps.steps import Aws, Env, Install, Preload, Secret, Upload

__all__ = ["Aws", "Env", "Install", "Preload", "Secret", "Upload", "from_data", "preloaded"]
