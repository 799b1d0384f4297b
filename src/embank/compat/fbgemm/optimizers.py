"""FBGEMM's optimizer arguments as one of embank's optimizers."""

from typing import Any, NamedTuple

from torch import nn

from embank import optim
from embank.compat.fbgemm.arguments import Arguments, refuse
from embank.compat.fbgemm.enums import OptimType, SparseType, WeightDecayMode, member
from embank.kernels.symbolic import Value
from embank.optim.rules import adam_direction


class RowCountingAdam(optim.TableOptimizer):
    """AdamW whose bias correction follows each row's own count of updates."""

    def __init__(self, model: nn.Module, lr: float, betas: Any, eps: float, weight_decay: float, **common: Any) -> None:
        super().__init__(model, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay), **common)

    def rule(self, row: optim.Row, lr: Value, betas: Any, eps: Value, weight_decay: Value) -> None:
        count = row.state("row_counter", per_row=True) + 1
        row.store(row_counter=count)
        row.weight -= lr * (adam_direction(row, row.grad, betas, eps, step=count) + weight_decay * row.weight)


class State(NamedTuple):
    """A piece of optimizer state: FBGEMM's prefix for its buffers, and its column's name."""

    prefix: str
    column: str
    per_row: bool = False


class Choice(NamedTuple):
    """An optimizer, what it is built with, and its state in FBGEMM's order."""

    kind: type[optim.TableOptimizer]
    options: dict[str, Any]
    states: tuple[State, ...]

    def state_bytes(self, dim: int) -> int:
        return sum(4 if state.per_row else 4 * dim for state in self.states)


_FIRST, _SECOND = State("momentum1", "exp_avg"), State("momentum2", "exp_avg_sq")
_ROWWISE_SECOND = _SECOND._replace(per_row=True)
_ADAM = ("betas", "eps", "weight_decay")
# For each of FBGEMM's optimizers: embank's, the arguments that it takes besides the rate, and its state.
_RULES: dict[OptimType, tuple[type[optim.TableOptimizer], tuple[str, ...], tuple[State, ...]]] = {
    OptimType.EXACT_SGD: (optim.SGD, (), ()),
    OptimType.EXACT_ADAGRAD: (optim.Adagrad, ("eps",), (State("momentum1", "sum"),)),
    OptimType.EXACT_ROWWISE_ADAGRAD: (optim.RowwiseAdagrad, ("eps",), (State("momentum1", "sum", True),)),
    OptimType.ADAM: (optim.AdamW, _ADAM, (_FIRST, _SECOND)),
    OptimType.PARTIAL_ROWWISE_ADAM: (optim.RowwiseAdam, _ADAM, (_FIRST, _ROWWISE_SECOND)),
    OptimType.LAMB: (optim.Lamb, _ADAM, (_FIRST, _SECOND)),
    OptimType.PARTIAL_ROWWISE_LAMB: (optim.RowwiseLamb, _ADAM, (_FIRST, _ROWWISE_SECOND)),
    OptimType.LARS_SGD: (optim.Lars, ("momentum", "eta", "weight_decay"), (State("momentum1", "momentum_buffer"),)),
}
# The modes that truly describe an optimizer's weight decay. That of the Adam and LAMB families is always decoupled.
_DECOUPLED = (WeightDecayMode.NONE, WeightDecayMode.DECOUPLE)
_DECAY_MODES = {
    OptimType.EXACT_SGD: (),
    OptimType.EXACT_ADAGRAD: (),
    OptimType.EXACT_ROWWISE_ADAGRAD: (WeightDecayMode.L2, WeightDecayMode.DECOUPLE),
    OptimType.LARS_SGD: (WeightDecayMode.NONE, WeightDecayMode.L2),
}


def choose(arguments: Arguments, counts_rows: bool) -> Choice:
    """`counts_rows` is FBGEMM's `use_rowwise_bias_correction`."""
    optimizer, mode = arguments.member(OptimType, "optimizer"), arguments.member(WeightDecayMode, "weight_decay_mode")
    if optimizer not in _RULES:
        refuse("optimizer", optimizer, f"it can be {', '.join(one.name for one in _RULES)}")
    if mode > WeightDecayMode.DECOUPLE:
        refuse("weight_decay_mode", mode, "it can be NONE, L2 or DECOUPLE")
    for dtype in (arguments.optimizer_state_dtypes or {}).values():
        if member(SparseType, "optimizer_state_dtypes", dtype) is not SparseType.FP32:
            refuse("optimizer_state_dtypes", dtype, "state is FP32")
    kind, names, states = _RULES[optimizer]
    given = {**vars(arguments), "betas": (arguments.beta1, arguments.beta2)}
    options = {"lr": float(arguments.learning_rate), **{name: given[name] for name in names}}
    if optimizer is OptimType.EXACT_ROWWISE_ADAGRAD and mode:
        options |= dict(weight_decay=arguments.weight_decay, decoupled_weight_decay=mode is WeightDecayMode.DECOUPLE)
    check_decay(optimizer, mode, arguments.weight_decay)
    if optimizer is OptimType.EXACT_SGD and arguments.momentum not in (0, 0.9):  # the default says nothing
        refuse("momentum", arguments.momentum, "EXACT_SGD has none, and FBGEMM would ignore it")
    if counts_rows:
        if optimizer is not OptimType.ADAM:
            refuse("use_rowwise_bias_correction", True, "it is for ADAM")
        kind, states = RowCountingAdam, (*states, State("row_counter", "row_counter", True))
    return Choice(kind, options | {"max_norm": arguments.max_norm or None}, states)


def check_decay(optimizer: OptimType, mode: WeightDecayMode, weight_decay: float) -> None:
    """Refuses a decay that FBGEMM would ignore, or would apply in another way than `mode` asks for."""
    if weight_decay and mode not in (modes := _DECAY_MODES.get(optimizer, _DECOUPLED)):
        if not modes:
            refuse("weight_decay", weight_decay, f"{optimizer.name} has none, and FBGEMM would ignore it")
        wanted = " or ".join(one.name for one in modes)
        refuse("weight_decay", weight_decay, f"{optimizer.name} needs weight_decay_mode {wanted}, not {mode.name}")
