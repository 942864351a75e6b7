import random

from daskrig._dask import versions


def test_comparing_only_distinct_workers_gives_dasks_own_message():
    generator = random.Random(0)

    def node():
        return {"packages": {name: generator.choice("11112") for name in ("dask", "numpy")}}

    for count in range(30):
        given = (node(), {f"w{number}": node() for number in range(count)}, node())
        assert versions._of_distinct_workers(*given) == versions._error_message(*given)
