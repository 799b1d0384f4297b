"""Optimizers for tables, and the vocabulary for writing a rule of one's own."""

from embank.kernels.rules import Row
from embank.kernels.symbolic import exp, log, maximum, mean, minimum, norm, sign, sqrt, total, where
from embank.modules.bags import dense_parameters
from embank.optim.base import TableOptimizer
from embank.optim.combined import Combined, clip_grad_norm_
from embank.optim.rules import SGD, Adagrad, Adam, AdamW, Ftrl, Lamb, Lars, RowwiseAdagrad, RowwiseAdam, RowwiseLamb

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Combined",
    "Ftrl",
    "Lamb",
    "Lars",
    "Row",
    "RowwiseAdagrad",
    "RowwiseAdam",
    "RowwiseLamb",
    "TableOptimizer",
    "clip_grad_norm_",
    "dense_parameters",
    "exp",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "sign",
    "sqrt",
    "total",
    "where",
]
