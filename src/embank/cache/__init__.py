"""Row to slot: keeps the rows in use on the compute device, for tables that live elsewhere.

A batch takes a `Lease` on the slots of its rows. A slot is evicted only while a cache fetches another batch's rows,
or takes written ones, and never while a lease pins it: see `Pool._victims`, and the `admit` kernel on a GPU.
"""
