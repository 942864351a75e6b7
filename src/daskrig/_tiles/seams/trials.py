"""The driver's way to have workers try the function, and to refuse a call for what they find."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from daskrig._errors import ConfigError
from daskrig._plain_data import PlainData
from daskrig._tiles.grid import Grid, Shape, Window, overlap, round_up, whole, with_side
from daskrig._tiles.seams.region import Question, Region, margin_of
from daskrig._tiles.seams.windows import LEAST_CONTEXT, Windows
from daskrig._tiles.worker.work import Work

PARTS_DIFFER = "the combined parts of a window differ from its whole"
FOR_FILTERS = (
    "Give it a parameter named `tile`. If it looks at neighbouring pixels, pass a halo, and crop "
    "with `tile.crop` afterwards. If it returns positions, add the starts of `tile.read`."
)


class Trials(PlainData):
    name: str  # of the function
    work: Work
    windows: Windows
    # Gives each question's answer, or None if its worker raised or died.
    ask: Callable[[Sequence[Question]], list[Any]]

    @property
    def grid(self) -> Grid:
        return self.work.grid

    @property
    def seamed(self) -> list[int]:
        """The tiled axes on which the halo matters: those that are cut, or have a boundary."""
        margin = margin_of(self.grid)
        return [axis for axis, count in enumerate(self.grid.counts) if count > 1 or margin[axis]]

    def ask_each(self, windows: Sequence[Window], question: Callable[[Region], Any]) -> list[Any]:
        return self.ask([(window, question) for window in windows])

    def ask_at(self, spot: Shape, question: Callable[[Region], Any], sides: Shape = ()) -> Any:
        """Ask on a window around a point, by default of the usual size."""
        return self.ask([(self.windows.at(spot, sides or self.windows.sides()), question)])[0]

    def ask_beyond(self, spots: Sequence[Shape], question: Callable[..., Any]) -> list[Any]:
        """Ask on the blocks of the tiles at these points, whose neighbours `where` may skip.

        The question gets the tile's `write`, and a `read` that goes farther along one axis.
        """
        grid = self.grid
        array = whole(grid.extent)
        asked: list[Question] = []
        for spot, axis in itertools.product(filter(self.windows.is_kept, spots), self.seamed):
            tile = grid.tile_at(spot)
            block = overlap(tile.read, array)
            context = round_up(LEAST_CONTEXT, grid.size[axis])
            wide = with_side(block, axis, block[axis].start - context, block[axis].stop + context)
            asked.append((block, partial(question, write=tile.write, read=overlap(wide, array))))
        return list(filter(None, self.ask(asked)))

    def refusal(self, evidence: str, advice: str) -> ConfigError:
        return ConfigError(
            f"Tiling changes the result of {self.name}: {evidence}.\n  {advice}\n"
            "  If it is meant to depend on its tile, pass check_seams=False."
        )


def halo_text(halo: Sequence[int]) -> str:
    return f"halo={halo[0] if len(set(halo)) == 1 else tuple(halo)}"


def wider_halo_advice(halo: Shape) -> str:
    return f"It reads farther than the halo reaches. Try {halo_text(halo)}."


def short_halo_advice(halo: Shape) -> str:
    return (
        f"Either the halo is too small ({halo_text(halo)}), or the function isn't local. "
        "Raise `halo` to the distance from which it reads."
    )
