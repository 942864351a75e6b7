"""Settings: where they come from, what they may be, and what follows from them."""

from daskrig._spec.derive import parse_workers
from daskrig._spec.display import Row, explain
from daskrig._spec.quantities import parse_duration, parse_size
from daskrig._spec.spec import Spec, notices

__all__ = ["Row", "Spec", "explain", "notices", "parse_duration", "parse_size", "parse_workers"]
