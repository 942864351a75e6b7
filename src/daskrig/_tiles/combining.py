"""A call with `combine=`: reducing the tiles' values in their order."""

import pickle
from dataclasses import replace
from typing import Any

from daskrig._errors import ConfigError
from daskrig._tiles.call import Call
from daskrig._tiles.seams.values import Combine, check_values
from daskrig._tiles.worker.work import common_axes, pack_value
from daskrig._worker.folding import refuse_unordered


def combine_tiles(call: Call, combine: Combine) -> Any:
    order = call.indices
    if not order:
        raise ConfigError("`where` keeps no tile, so there is nothing to combine. Check the mask.")
    if call.work.tile_by and call.work.inputs:
        common_axes(call.work.inputs)  # A refusal comes better from here than from every tile.
    store = call.tile_store("value")
    left = store.missing(order)
    if call.check_seams and len(left) == len(order) and len(call.work.grid) > 1:
        with call.checking():
            check_values(call.trials, combine)

    total = None
    done = 0

    def add(payload: bytes) -> None:
        nonlocal total, done
        value = pickle.loads(payload)
        refuse_unordered(combine, value)
        total = combine(total, value) if done else value
        done += 1

    def catch_up() -> None:
        while done < len(order) and (payload := store.get(order[done])):
            add(payload)

    def take(index: int, payload: bytes) -> None:
        """A tile that comes before its turn waits in the store."""
        is_next = index == order[done]
        store.put(index, payload, is_needed=not is_next)
        if is_next:
            add(payload)
            catch_up()

    catch_up()
    call.compute(replace(call.work, task=pack_value), left, take)
    for index in order[done:]:  # None is left, unless the checkpoint has lost one.
        add(store[index])
    return total
