"""Click logs on disk, streamed as batches: `files` reads cells, `columns` parses them, and `log` makes batches."""
