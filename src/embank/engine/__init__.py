"""Lookups and training steps over a `TableSet`. Nothing here knows of `nn.Module`."""
