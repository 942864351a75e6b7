"""Sum up `mutmut results --all true` by module. Fails if tests noticed too few of the mutants."""

import sys
from collections import Counter

LEAST = 0.85
NOTICED = ("killed", "timeout")

tried, noticed = Counter(), Counter()
for line in sys.stdin:
    mutant, _, outcome = line.strip().partition(": ")
    if outcome not in ("", "not checked"):
        for part in (mutant.rpartition(".")[0], "total"):
            tried[part] += 1
            noticed[part] += outcome in NOTICED
for part in sorted(tried):
    print(f"{noticed[part] / tried[part]:4.0%}  {noticed[part]:4} of {tried[part]:4}  {part}")
print("`mutmut results` lists the survivors, and `mutmut show NAME` shows one.")
sys.exit(not tried or noticed["total"] < LEAST * tried["total"])
