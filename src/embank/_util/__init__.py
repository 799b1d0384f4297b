"""Helpers that know nothing of tables: files, threads and signals, and PyTorch's private interfaces."""
