"""What a checkpoint calls the parts of a model and of its optimizer."""

from torch import nn
from torch.optim import Optimizer

from embank.engine.trainer import Trainer
from embank.errors import ConfigError
from embank.modules.bags import EmbeddingBags, trainers_of
from embank.optim import Combined


class Names:
    """Paths in `model` as they would be without torch.compile's and DistributedDataParallel's wrappers."""

    def __init__(self, model: nn.Module) -> None:
        trainers, self._model = trainers_of(model), model
        self._wrapped = {
            (*filter(None, path.split(".")), child)
            for path, module in model.named_modules(remove_duplicate=False)
            for child in module._modules
            if child == "_orig_mod"
            or (child == "module" and isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel))
        }
        self.trainers: dict[str, Trainer] = {self.bare(path): trainer for path, trainer in trainers.items()}
        self.table_keys = {
            self.bare(path): [self.bare(key) for key in module.state_keys(f"{path}." if path else "")]
            for path, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, EmbeddingBags)
        }
        self.tables = {id(h): (trainer, n) for trainer in trainers.values() for n, h in enumerate(trainer.handles)}
        shardings = [trainer.tables.sharding for trainer in trainers.values() if trainer.tables.sharding]
        if len({id(sharding.communicator.group) for sharding in shardings}) > 1:
            raise ConfigError("the sharded modules of one checkpoint need the same process group")
        self.shardings, self.ranks = shardings, shardings[0].communicator if shardings else None

    def bare(self, path: str) -> str:
        parts = tuple(path.split("."))
        return ".".join(part for end, part in enumerate(parts, 1) if parts[:end] not in self._wrapped)

    def parameters(self, optimizer: Optimizer) -> list[str]:
        """The name and shape of each parameter. An optimizer's own state dict knows them only by position."""
        names = {parameter: self.bare(path) for path, parameter in self._model.named_parameters()}
        return [
            f"{names.get(parameter, '(not in the model)')} {list(parameter.shape)}"
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]


def parts_of(optimizer: Optimizer | None) -> list[Optimizer]:
    if isinstance(optimizer, Combined):
        return [part for member in optimizer.optimizers for part in parts_of(member)]
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise ConfigError(
            f"expected one optimizer, not {type(optimizer).__name__}: join several with embank.optim.Combined, "
            "and pass other state as extra="
        )
    return [] if optimizer is None else [optimizer]


def type_of(optimizer: Optimizer) -> str:
    """Tells embank's Adam from torch's, and does not change when a user's class moves to another file."""
    kind = type(optimizer)
    package = kind.__module__.partition(".")[0]
    return f"{package}.optim.{kind.__name__}" if package in ("embank", "torch") else kind.__name__
