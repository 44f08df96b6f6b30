"""One module for each engine, imported only in its worker process.

`ways(row, path) -> dict[str, Prepare]` names the ways in which the engine can run a row.
A worker calls it for all its rows before it prepares any.
`facts() -> dict[str, str]` says what it ran on.
"""
