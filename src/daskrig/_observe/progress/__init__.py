"""Progress in a terminal, a notebook or a log. Start with `display.py`."""
