"""The torch-facing modules, and how they take part in autograd and torch.compile."""
