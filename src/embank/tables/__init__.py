"""A module's tables and everything that happens to their rows, for training and serving alike. See `TableSet`."""
