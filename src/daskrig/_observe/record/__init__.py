"""The run record, `events.jsonl` and `status.json`: written by the driver, read by the commands.

Start with `schema.py`, which declares the format that docs/stored-formats.md describes.

    events -> recorder (with item_lines) -> events.jsonl -> reader -> history (with tables)
    the `Spec` -> run_line           -> the first line of events.jsonl
    events -> status                     -> status.json, and the progress bars

The `Observer` does the writing. Nothing on the way there touches the clock or the disk, so tests
can record a week in a moment.
"""
