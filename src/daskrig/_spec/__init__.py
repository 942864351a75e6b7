"""Settings: where they come from, what they may be, and what follows from them.

Start with `settings.py`, which declares each setting once, and `sources.py`, which takes them
from keywords, variables and profiles to a finished `Spec`:

    sources       which source wins
      profiles    finding `daskrig.yaml`, and following `extends`
                  each file is a `profile_file`, parsed by `yaml_reader`
      jobqueue    dask-jobqueue's keys as our settings; found by `dask_config`
      validation  one source's names and values, with the parsers in `values` and `quantities`
      steps       the values of `setup`, and `steps_in_profiles` as a profile writes them
      derive      defaults that follow from other settings, and from the `machine`
      pools       each pool's settings, over the cluster's
      resources   what a job holds beside its workers' memory
    spec          the public `Spec`
    messages      about mistakes
    display       settings as text, through `masking`

Nothing stops at the first mistake. Each step adds to a list of `mistakes`, and one `ConfigError`
names them all. Workers of attached clusters import this package for its steps, so at import it
needs no library that Dask doesn't.
"""

from daskrig._spec.quantities import parse_duration, parse_size
from daskrig._spec.spec import Spec, explain, notices, parse_workers, pool_specs

__all__ = [
    "Spec",
    "explain",
    "notices",
    "parse_duration",
    "parse_size",
    "parse_workers",
    "pool_specs",
]
