"""Row to slot: keeps the rows in use on the compute device, for tables that live elsewhere."""
