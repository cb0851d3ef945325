"""The planner: who multiplies what, and which rows travel. Pure functions, with no Dask.

Start at `selector.select`, which turns a `Problem` into a `Schedule` to run and a `Plan`
to show. It estimates what each worker needs (`demand`), what would travel (`flow`) and
how long that takes (`costs`), and then lists the messages (`pipeline`, `program`). `halo`
and `hop` run later, on the workers, and find the exact rows.
"""
