"""A run's report, in each of its forms."""

import os
from contextlib import suppress
from pathlib import Path

from daskrig._errors import ConfigError
from daskrig._observe import export
from daskrig._observe.advice import advise
from daskrig._observe.reader import read
from daskrig._observe.summary import summary
from daskrig._observe.usage import usage
from daskrig._observe.verdict import verdict
from daskrig._runs import Run
from daskrig._units import count_text


class Report:
    def __init__(self, run: Run) -> None:
        self.history = read(run)
        self.verdict = verdict(self.history)
        self.usage = usage(self.history)
        self.advice = advise(self.history, self.usage)

    def summary(self) -> str:
        return summary(self.history, self.verdict, self.usage, self.advice)

    def page(self) -> str:
        from daskrig._observe.page import page

        return page(self.history, self.verdict, self.usage, self.advice)

    def write(self, path: Path) -> str:
        """Write the form that the suffix names, whole or not at all, and say what was done."""
        items = {".csv": export.write_csv, ".json": export.write_json}.get(path.suffix.lower())
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{target.name[:100]}.{os.getpid()}.partial")
        try:
            with open(partial, "w", encoding="utf-8", newline="") as file:
                if items:
                    items(self.history, file)
                else:
                    file.write(self.page())
            partial.replace(target)
        except OSError as error:
            raise ConfigError(
                f"Can't write {path}: {error.strerror}. Give -o a file in a writable folder."
            ) from None
        finally:
            with suppress(OSError):
                partial.unlink()
        if items and (missing := export.left_out(self.history)):
            return f"Wrote {path}, without {count_text(missing, 'item')} kept only as totals."
        return f"Wrote {path}"
