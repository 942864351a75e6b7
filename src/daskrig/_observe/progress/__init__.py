"""Progress while a run goes on. Start with `display.py`.

It makes a `Panel` of text for each call or wait, and hands it to a view that suits the place:
`terminal.py`, `notebook.py`, or lines in a log (`views.py`).
"""
