"""The path from a batch to updated rows. It knows nothing of `nn.Module` or `Optimizer`."""
