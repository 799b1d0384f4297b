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


def adam(w, g, s, t, lr, eps=1e-8, weight_decay=0, beta1=0.9, beta2=0.999):
    """AdamW that makes up for idle steps. `s` also keeps the row's last step, and the drift applied in advance."""
    r, last = beta1 / beta2**0.5, s.get("last", 0)
    idle = t - 1 - last

    def drift(step):
        correction = (1 - beta2 ** (step + 1 / (1 - r))) ** 0.5
        size = r / (1 - r) * correction / (1 - beta1 ** (step + 1 / (1 - r)))
        return size, s["m"] / (s["v"].sqrt() + correction * eps)

    size, direction = drift(last)
    w = w - lr * (size - r**idle * drift(t - 1)[0] - s.get("advance", 0)) * direction
    s["m"] *= beta1**idle
    s["v"] *= beta2**idle
    w = adam_family(False, False)(w * (1 - lr * weight_decay) ** idle, g, s, t, lr, (beta1, beta2), eps, weight_decay)
    size, direction = drift(t)
    s["last"], s["advance"] = t, (1 - r**idle) * size
    return w - lr * s["advance"] * direction


def lars(w, g, s, t, lr, momentum=0.9, eta=1e-3, weight_decay=0):
    s["m"][:] = momentum * s["m"] + lr * eta * w.norm() / (g.norm() + weight_decay * w.norm()) * (g + weight_decay * w)
    return w - s["m"]


def ftrl(w, g, s, t, lr, l1=0, l2=0, beta=0):
    s["m"] += g - ((s["v"] + g * g).sqrt() - s["v"].sqrt()) / lr * w
    s["v"] += g * g
    return torch.where(s["m"].abs() <= l1, 0, (s["m"].sign() * l1 - s["m"]) / ((beta + s["v"].sqrt()) / lr + l2))
