"""Update rules in float64. Each takes a row's weights, gradient and state and the step, and returns new weights."""

import torch


def rowwise_adagrad(
    w, g, s, t, lr, eps=1e-8, weight_decay=0, decoupled_weight_decay=False, initial_accumulator_value=0
):
    seen = g if decoupled_weight_decay else g + weight_decay * w
    s["v"] += seen.square().mean() + (s["new"] * initial_accumulator_value)
    rate = lr / (s["v"].sqrt() + eps)
    return (1 - (lr if decoupled_weight_decay else rate) * weight_decay) * w - rate * g


def adam_family(per_row, trust):
    def formula(w, g, s, t, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0):
        s["m"][:] = betas[0] * s["m"] + (1 - betas[0]) * g
        s["v"][:] = betas[1] * s["v"] + (1 - betas[1]) * (g.square().mean() if per_row else g.square())
        u = s["m"] / (1 - betas[0] ** t) / ((s["v"] / (1 - betas[1] ** t)).sqrt() + eps) + weight_decay * w
        return w - lr * (w.norm() / u.norm() if trust else 1) * u

    return formula


def lars(w, g, s, t, lr, momentum=0.9, eta=1e-3, weight_decay=0):
    s["m"][:] = momentum * s["m"] + lr * eta * w.norm() / (g.norm() + weight_decay * w.norm()) * (g + weight_decay * w)
    return w - s["m"]


def ftrl(w, g, s, t, lr, l1=0, l2=0, beta=0):
    s["m"] += g - ((s["v"] + g * g).sqrt() - s["v"].sqrt()) / lr * w
    s["v"] += g * g
    return torch.where(s["m"].abs() <= l1, 0, (s["m"].sign() * l1 - s["m"]) / ((beta + s["v"].sqrt()) / lr + l2))
