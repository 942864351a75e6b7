"""One module for each kind of storage. Each imports its own library, and only when used."""
