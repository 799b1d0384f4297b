"""Click logs on disk, streamed as batches: layout -> files -> columns -> cells -> log -> samples."""
