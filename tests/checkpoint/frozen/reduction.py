"""Made `reduction-2`, with `python reduction.py reduction-2`."""

import sys

import daskrig


def item(n):
    print("ran", n)
    return str(n), bytes(17_000 if n else 0)


def join(left, right):
    return left[0] + right[0], max(left[1], right[1])


with daskrig.Cluster("debug", progress=False) as cluster:
    print(cluster.reduce(item, iter(range(6)), combine=join, checkpoint=sys.argv[1])[0])
