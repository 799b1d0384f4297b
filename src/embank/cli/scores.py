"""AUC and log loss over any number of samples, in constant memory."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embank.cli.team import Team
from embank.errors import UsageError

_BINS = 1 << 18
_RANGE = 8.0  # of asinh(logit), which gives the finest bins to the logits that are common


class Scores:
    """Counts each class in a histogram of logits. Only logits less than about 0.0002 apart count as tied."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, _BINS))
        self._loss = 0.0

    def add(self, logits: Tensor, labels: Tensor) -> None:
        logits, labels = logits.cpu().double(), labels.cpu().double()
        if not logits.isfinite().all():
            raise UsageError("training diverged: lower --lr or --dense-lr")
        self._loss += float(F.binary_cross_entropy_with_logits(logits, labels, reduction="sum"))
        bins = ((logits.asinh() + _RANGE) * (_BINS / (2 * _RANGE))).clamp(0, _BINS - 1)
        np.add.at(self._counts, (labels.long().numpy(), bins.long().numpy()), 1)

    def join(self, team: Team) -> None:
        """Adds what the other ranks have counted."""
        team.sum(torch.from_numpy(self._counts))
        (self._loss,) = team.totals(self._loss)

    @property
    def auc(self) -> float:
        negatives, positives = self._counts
        beaten = negatives.cumsum() - negatives / 2
        return float((positives * beaten).sum() / (positives.sum() * negatives.sum()))

    @property
    def log_loss(self) -> float:
        return self._loss / float(self._counts.sum())
