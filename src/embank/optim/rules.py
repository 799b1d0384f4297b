"""The optimizers. Each `rule` is the only place where its formula is written, for every back end.

All take the keyword arguments of `TableOptimizer` as well.
"""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from embank.engine.trainer import Trainer
from embank.errors import ConfigError
from embank.kernels.rules import LAST_STEP, Row, stamp_of
from embank.kernels.symbolic import Value, maximum, mean, norm, sign, sqrt, where
from embank.optim.base import TableOptimizer
from embank.optim.groups import is_number
from embank.optim.idle_steps import TINY, IdleSteps
from embank.tables.row_source import RowSource, TensorRows


class SGD(TableOptimizer):
    """`torch.optim.SGD` on the rows that have a gradient."""

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **common: Any,
    ) -> None:
        options = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(model, options, **common)

    def check(self, options: Mapping[str, Any]) -> None:
        super().check(options)
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ConfigError("nesterov needs a momentum and no dampening")

    def rule(self, row: Row, lr: Value, momentum: Value, dampening: Value, weight_decay: Value, nesterov: bool) -> None:
        direction = grad = _with_decay(row, weight_decay)
        if momentum:
            damped = grad * where(row.step == 1, 1, 1 - dampening) if dampening else grad
            buffer = momentum * row.state("momentum_buffer") + damped
            row.store(momentum_buffer=buffer)
            direction = grad + momentum * buffer if nesterov else buffer
        row.weight -= lr * direction


class Adagrad(TableOptimizer):
    """`torch.optim.Adagrad` on the rows that have a gradient."""

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **common: Any,
    ) -> None:
        options = dict(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps)
        super().__init__(model, options | {"initial_accumulator_value": initial_accumulator_value}, **common)

    def rule(
        self, row: Row, lr: Value, lr_decay: Value, weight_decay: Value, eps: Value, initial_accumulator_value: Any
    ) -> None:
        grad = _with_decay(row, weight_decay)
        squares = row.state("sum", initial=initial_accumulator_value) + grad * grad
        row.store(sum=squares)
        row.weight -= lr / (1 + (row.step - 1) * lr_decay) * (grad / (sqrt(squares) + (eps + TINY)))


class RowwiseAdagrad(TableOptimizer):
    """Adagrad with one accumulator per row, of the mean squared gradient: FBGEMM's EXACT_ROWWISE_ADAGRAD."""

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        initial_accumulator_value: float = 0,
        **common: Any,
    ) -> None:
        options = dict(lr=lr, eps=eps, weight_decay=weight_decay, decoupled_weight_decay=decoupled_weight_decay)
        super().__init__(model, options | {"initial_accumulator_value": initial_accumulator_value}, **common)

    def rule(
        self,
        row: Row,
        lr: Value,
        eps: Value,
        weight_decay: Value,
        decoupled_weight_decay: bool,
        initial_accumulator_value: Any,
    ) -> None:
        grad = _decay(row, lr, weight_decay, decoupled_weight_decay)
        squares = row.state("sum", per_row=True, initial=initial_accumulator_value) + mean(grad * grad)
        row.store(sum=squares)
        row.weight -= _ratio(lr, sqrt(squares) + eps, 0) * grad


class Adam(TableOptimizer):
    """`torch.optim.Adam`, at the cost of the rows that have a gradient.

    An update also makes up for the steps in which its row had none: for their momentum, and for the decay of moments
    and weights. With `lazy=True` it does not, as in `torch.optim.SparseAdam`.
    """

    earlier_options = MappingProxyType({"lazy": True})

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        lazy: bool = False,
        **common: Any,
    ) -> None:
        options = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(model, options | {"decoupled_weight_decay": decoupled_weight_decay, "lazy": lazy}, **common)

    def check(self, options: Mapping[str, Any]) -> None:
        super().check(options)
        if options.get("lazy", True) or options["amsgrad"]:
            return
        first, second = map(float, _pair(options["betas"]))
        if first and first**2 >= second:
            raise ConfigError(
                f"with betas={options['betas']}, the steps of a row without a gradient never shrink. "
                "Make the second beta larger than the square of the first, or pass lazy=True"
            )

    def rule(
        self,
        row: Row,
        lr: Value,
        betas: Any,
        eps: Value,
        weight_decay: Value,
        amsgrad: bool,
        decoupled_weight_decay: bool,
        lazy: bool = True,  # which an optimizer that an earlier release pickled does not pass
    ) -> None:
        if idle_steps := None if lazy else IdleSteps(row, lr, _pair(betas), eps, amsgrad):
            idle_steps.catch_up(weight_decay, decoupled_weight_decay)
        grad = _decay(row, lr, weight_decay, decoupled_weight_decay)
        row.weight -= lr * adam_direction(row, grad, betas, eps, amsgrad=amsgrad)
        if idle_steps:
            idle_steps.anticipate()

    def follow_write(self, trainer: Trainer, table: int, batches: Iterable[Tensor]) -> None:
        """Marks the rows as up to date. Their next update would otherwise decay them for the steps before the write."""
        if (group := _group_of(self, trainer.handles[table]))["weight_decay"] and not group.get("lazy", True):
            state = trainer.tables.optimizer_state(table)
            for rows in batches:
                state[LAST_STEP][rows.cpu()] = stamp_of(int(state["step"]))


class AdamW(Adam):
    """`torch.optim.AdamW`, at the cost of the rows that have a gradient. It takes `lazy`, as `Adam` does."""

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(model, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **common)


class _FbgemmAdam(TableOptimizer):
    """Adam's direction plus decoupled decay, which FBGEMM's Adam and LAMB families share."""

    _per_row: bool  # one second moment per row
    _trust: bool  # scale the step by the ratio of the row's norm to its own

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        **common: Any,
    ) -> None:
        super().__init__(model, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay), **common)

    def rule(self, row: Row, lr: Value, betas: Any, eps: Value, weight_decay: Value) -> None:
        direction = adam_direction(row, row.grad, betas, eps, per_row=self._per_row)
        if weight_decay:
            direction += weight_decay * row.weight
        row.weight -= (lr * _trust(norm(row.weight), norm(direction)) if self._trust else lr) * direction


class RowwiseAdam(_FbgemmAdam):
    """AdamW with one second moment per row: FBGEMM's PARTIAL_ROWWISE_ADAM."""

    _per_row, _trust = True, False


class Lamb(_FbgemmAdam):
    """LAMB with each row as a layer (You et al., 2019)."""

    _per_row, _trust = False, True


class RowwiseLamb(_FbgemmAdam):
    """LAMB with one second moment per row: FBGEMM's PARTIAL_ROWWISE_LAMB."""

    _per_row, _trust = True, True


class Lars(TableOptimizer):
    """LARS with each row as a layer (You et al., 2017). `eta` is the trust coefficient."""

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 1e-2,
        momentum: float = 0.9,
        eta: float = 1e-3,
        weight_decay: float = 0,
        **common: Any,
    ) -> None:
        super().__init__(model, dict(lr=lr, momentum=momentum, eta=eta, weight_decay=weight_decay), **common)

    def rule(self, row: Row, lr: Value, momentum: Value, eta: Value, weight_decay: Value) -> None:
        length = norm(row.weight)
        rate = lr * eta * _trust(length, norm(row.grad) + weight_decay * length)
        buffer = momentum * row.state("momentum_buffer") + rate * _with_decay(row, weight_decay)
        row.store(momentum_buffer=buffer)
        row.weight -= buffer


class Ftrl(TableOptimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose alpha is `lr`. `l1` drives weights to exactly zero.

    A weight is a function of its state, so `write`, and a load of weights alone, also change the state.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 1e-2,
        *,
        l1: float = 0,
        l2: float = 0,
        beta: float = 0,
        initial_accumulator_value: float = 0,
        **common: Any,
    ) -> None:
        options = dict(lr=lr, l1=l1, l2=l2, beta=beta, initial_accumulator_value=initial_accumulator_value)
        super().__init__(model, options, **common)

    def rule(self, row: Row, lr: Value, l1: Value, l2: Value, beta: Value, initial_accumulator_value: Any) -> None:
        before = row.state("sum", initial=initial_accumulator_value)
        after = before + row.grad * row.grad
        # This is lr times the paper's z, so that lr can be scheduled, and can be 0.
        linear = row.state("linear") + lr * row.grad - (sqrt(after) - sqrt(before)) * row.weight
        row.store(sum=after, linear=linear)
        curvature = beta + sqrt(after) + lr * l2
        solved = where(abs(linear) <= lr * l1, 0, (sign(linear) * (lr * l1) - linear) / curvature)
        row.weight = where(curvature == 0, row.weight, solved)

    def follow_write(self, trainer: Trainer, table: int, batches: Iterable[Tensor], only_stale: bool = False) -> None:
        """Gives the rows the state that solves to their weights. Their next update would otherwise undo the write."""
        group = _group_of(self, trainer.handles[table])
        lr, l1, l2, beta = (float(group[name]) for name in ("lr", "l1", "l2", "beta"))
        column, state = trainer.tables.column(table), trainer.tables.optimizer_state(table)
        for rows in map(Tensor.cpu, batches):
            sums, weights = state["sum"][rows], column[rows].float()
            curvature = beta + sums.sqrt() + lr * l2
            fitting = -weights * curvature - weights.sign() * (lr * l1)
            if only_stale:
                linear, precision = state["linear"][rows], torch.finfo(column.dtype)
                solved = -linear.sign() * (linear.abs() - lr * l1).relu() / curvature
                is_current = solved.isclose(weights, max(precision.eps, 1e-5), precision.tiny) | (curvature == 0)
                is_untrained = (sums == group["initial_accumulator_value"]).all(1, keepdim=True)
                fitting = linear.where(is_current | is_untrained, fitting)
            state["linear"][rows] = fitting

    def follow_load(self, trainer: Trainer, table: int) -> None:
        if trainer.tables.steps[table]:
            column = trainer.tables.column(table)
            rows = column if isinstance(column, RowSource) else TensorRows(column)
            self.follow_write(trainer, table, rows.written(), only_stale=True)


def _group_of(optimizer: TableOptimizer, handle: Tensor) -> dict[str, Any]:
    return next(group for group in optimizer.param_groups if any(handle is one for one in group["params"]))


def _with_decay(row: Row, weight_decay: Value) -> Value:
    return row.grad + weight_decay * row.weight if weight_decay else row.grad


def _decay(row: Row, lr: Value, weight_decay: Value, decoupled: bool) -> Value:
    """Shrinks the row if decay is decoupled, and else adds it to the gradient. Returns the gradient."""
    if not (decoupled and weight_decay):
        return _with_decay(row, weight_decay)
    row.weight *= 1 - lr * weight_decay
    return row.grad


def adam_direction(
    row: Row,
    grad: Value,
    betas: tuple[Value, Value],
    eps: Value,
    per_row: bool = False,
    amsgrad: bool = False,
    step: Value | None = None,
) -> Value:
    """Updates Adam's moments. Their bias is corrected for `step` updates: by default, the table's."""
    beta1, beta2 = _pair(betas)
    first = beta1 * row.state("exp_avg") + (1 - beta1) * grad
    square = mean(grad * grad) if per_row else grad * grad
    second = beta2 * row.state("exp_avg_sq", per_row=per_row) + (1 - beta2) * square
    row.store(exp_avg=first, exp_avg_sq=second)
    if amsgrad:
        second = maximum(second, row.state("max_exp_avg_sq"))
        row.store(max_exp_avg_sq=second)
    # Both bias corrections are folded into constants of the step.
    step = row.step if step is None else step
    correction = 1 - beta1**step
    spread = sqrt(second) * (correction / sqrt(1 - beta2**step)) + (correction * eps + TINY)
    return first * (1 / spread) if per_row else first / spread


def _pair(betas: Any) -> tuple[Any, Any]:
    if (
        not isinstance(betas, tuple | list)
        or len(betas) != 2
        or not all(isinstance(b, Value) or is_number(b) for b in betas)
    ):
        raise ConfigError("betas must be two numbers")
    return betas[0], betas[1]


def _ratio(numerator: Value, denominator: Value, otherwise: float) -> Value:
    return where(denominator == 0, otherwise, numerator / denominator)


def _trust(length: Value, step_length: Value) -> Value:
    """Their ratio, or 1 where either is 0: a row of zeros can then start to move."""
    return where(length == 0, 1, _ratio(length, step_length, 1))
