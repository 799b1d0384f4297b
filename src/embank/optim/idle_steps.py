"""What dense Adam does to a row in the steps that give it no gradient, in closed form.

Dense Adam goes on decaying such a row's moments m and v, and goes on moving it by m / sqrt(v). That ratio shrinks by
r = beta1 / sqrt(beta2) a step, so the moves are a geometric series, which is called the row's drift here.

The drift is nine times the update that started it, by default, and most of it is over within twenty steps. Were it left
to the row's next update, lookups would read a rare row with a tenth of what it last learned. So an update applies in
advance the drift of as many steps as the row has just been idle, and the next one settles the difference. A row that
has a gradient at every step gets none in advance, and so gets torch's formula exactly.
"""

from embank.kernels.rules import Row
from embank.kernels.symbolic import Level, Value, exp, log, maximum, sqrt, total, where

TINY = 1e-37  # keeps 0 / 0 out when eps is 0, and vanishes beside any other eps


class IdleSteps:
    """Traces the work for one row's idle steps: `catch_up` before Adam's update, and `anticipate` after it."""

    def __init__(self, row: Row, lr: Value, betas: tuple[Value, Value], eps: Value, amsgrad: bool) -> None:
        self.row, self.lr, self.eps, (self.beta1, self.beta2) = row, lr, eps, betas
        self.amsgrad, self.first, self.second = amsgrad, row.state("exp_avg"), row.state("exp_avg_sq")
        # A row that has moments, but no update on record, was trained with `lazy=True` at some unknown step.
        is_unknown = (row.idle == row.step - 1) & (total(self.second) > 0)
        self.count = where(is_unknown, 0, row.idle)
        self.advance = where(is_unknown, 0, row.state("advance", per_row=True))
        self.ratio = self.beta1 if amsgrad else self.beta1 / (sqrt(self.beta2) + TINY)
        self.left = _power(self.ratio, self.count)  # the share of a drift that comes after so many steps

    def catch_up(self, weight_decay: Value, decoupled: bool) -> None:
        """Brings the row and its moments to where the step before this one would have left them."""
        row, count = self.row, self.count
        whole, direction = self._drift(row.step - 1 - count)
        due = where(count == 0, 0, whole - self.left * self._drift(row.step - 1)[0])
        row.weight -= self.lr * (due - self.advance) * direction

        kept1, half2 = _power(self.beta1, count), _power(sqrt(self.beta2), count)
        first, second = kept1 * self.first, half2 * half2 * self.second
        if weight_decay and decoupled:
            row.weight *= _power(abs(1 - self.lr * weight_decay), count)
        elif weight_decay:
            # The decay is then the row's gradient. It shrinks the row at a rate that follows from v halfway through.
            pull = weight_decay * row.weight
            midway = half2 * self.second + (1 - half2) * pull * pull
            midway = maximum(midway, row.state("max_exp_avg_sq")) if self.amsgrad else midway
            correction = sqrt(1 - _power(self.beta2, row.step - count / 2))
            steps = count - (1 - kept1) * (self.beta1 / (1 - self.beta1))  # less those that the drift stands for
            spread = sqrt(midway) + (correction * self.eps + TINY)
            rate = maximum(steps, 0) * (self.lr * weight_decay) * correction / spread
            shrunk = 1 / (1 + rate * (1 + rate / 2))  # about exp(-rate), and vectorized
            row.weight *= shrunk
            first += (1 - kept1) * shrunk * pull
            second += (1 - half2 * half2) * shrunk * pull * pull
        row.store(exp_avg=first, exp_avg_sq=second)

    def anticipate(self) -> None:
        """Applies the drift of the steps for which the row is likely to be idle now."""
        whole, direction = self._drift(self.row.step)
        self.row.store(advance=(advance := (1 - self.left) * whole))
        self.row.weight -= self.lr * advance * direction

    def _drift(self, step: Value) -> tuple[Value, Value]:
        """All the drift after `step` is lr times the product of these. Bias is corrected as at its mean step."""
        middle = step + 1 / (1 - self.ratio)
        correction = sqrt(1 - _power(self.beta2, middle))
        second = self.row.state("max_exp_avg_sq" if self.amsgrad else "exp_avg_sq")
        direction = self.row.state("exp_avg") / (sqrt(second) + (correction * self.eps + TINY))
        return self.ratio / (1 - self.ratio) * correction / (1 - _power(self.beta1, middle)), direction


def _power(base: Value, count: Value) -> Value:
    """It is 1 for a count of 0, whatever the base, and stays above the subnormal numbers, which slow a CPU down."""
    exponent = log(base + TINY) * count
    return exp(exponent if exponent.level == Level.TABLE else maximum(exponent, -30))
