"""`embank demo`: a table's whole life. `training.py` and `serving.py` show the public API at work."""
