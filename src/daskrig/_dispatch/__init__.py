"""The one dispatcher behind `map`, `stream`, `submit` and `tiles`."""
