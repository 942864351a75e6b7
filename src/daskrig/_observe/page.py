"""The report as one HTML page, with no scripts and nothing to fetch."""

import json
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

from daskrig._observe import charts, summary
from daskrig._observe.advice import Advice
from daskrig._observe.export import left_out
from daskrig._observe.history import History
from daskrig._observe.usage import Usage, core_time_text
from daskrig._observe.verdict import Verdict
from daskrig._observe.wording import plain
from daskrig._units import count_text, size_text, time_text


def _shown(value: object) -> object:
    if isinstance(value, float):
        return round(value, 2)
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        time=time_text, size=size_text, cores=core_time_text, count=count_text, number="{:,}".format
    )
    folder = files(__package__)
    style = Markup((folder / "report.css").read_text("utf-8"))
    return environment.from_string((folder / "report.html").read_text("utf-8"), {"style": style})


def page(history: History, verdict: Verdict, usage: Usage, advice: Advice) -> str:
    lanes, hidden_lanes = charts.timeline(history)
    return _template().render(
        history=history,
        heading=summary.heading(history),
        verdict=verdict,
        usage=usage,
        advice=advice,
        figures=summary.figures(history, usage),
        ticks=charts.time_ticks(max(history.seconds, 0.1)),
        activity=charts.activity(history) if len(lanes) > 12 else None,
        lanes=lanes,
        hidden_lanes=hidden_lanes,
        memory=charts.memory(history),
        spreads=charts.spreads(history),
        tile_maps=charts.tile_maps(history),
        summed=left_out(history),
        notices=list(dict.fromkeys(history.notices))[:50],
        config=json.dumps(history.dask["config"], indent=1) if history.dask else "",
    )
