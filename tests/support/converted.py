"""Trains a model of torch's modules beside its converted copy."""

import copy

import torch

import embank
from embank import optim


def twins(model, **options):
    return model, embank.convert(copy.deepcopy(model), **{"min_size": 0, **options})


def optimizer_for(model, kind="SGD", **options):
    """torch's optimizer over all parameters, as the model's authors made it, and embank's if there are tables."""
    stock = getattr(torch.optim, kind)(model.parameters(), **options)
    if not any(isinstance(module, embank.EmbeddingBags) for module in model.modules()):
        return stock
    return optim.Combined(stock, getattr(optim, kind)(model, **options))


def assert_same_state(model, other, **tolerances):
    states = [
        {key: value[:] if value.shape else value for key, value in m.state_dict().items()} for m in (model, other)
    ]
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*states, **tolerances)


def assert_train_alike(models, loss_of, steps=3, kind="SGD", before_step=None, lr=0.1, **tolerances):
    """`loss_of(model)` may draw random numbers, which are the same for both."""
    optimizers = [optimizer_for(model, kind, lr=lr) for model in models]
    for step in range(steps):
        results = []
        for model, optimizer in zip(models, optimizers, strict=True):
            torch.manual_seed(step)
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            results.append((loss.detach(), before_step and before_step(model)))
            optimizer.step()
        torch.testing.assert_close(*results, **tolerances)
    assert_same_state(*models, **tolerances)
