"""The GPU back end: Triton kernels. Nothing in a training step waits for the device."""

from embank.kernels.gpu.backend import GpuBackend

__all__ = ["GpuBackend"]
