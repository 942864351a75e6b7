"""The run record: `events.jsonl` and `status.json`, written and read back.

Start with `schema.py`, which declares the format.
"""
