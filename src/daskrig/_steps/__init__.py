"""Setup steps, as plain data. Files and variables are read only when a cluster takes a step."""

from daskrig._steps.preloads import preloaded
from daskrig._steps.profile import from_data
from daskrig._steps.steps import Aws, Env, Install, Preload, Secret, Upload

__all__ = ["Aws", "Env", "Install", "Preload", "Secret", "Upload", "from_data", "preloaded"]
