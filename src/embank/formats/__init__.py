"""File formats: atomic folders, manifests and tensor files. docs/formats.md specifies their bytes."""
