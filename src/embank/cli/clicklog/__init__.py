"""Click logs on disk, streamed as batches: files -> columns -> cells -> log -> samples."""
