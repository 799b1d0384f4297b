"""The weights of rows that were never written."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from embank.errors import RangeError
from embank.kernels.arrays import TABLE, prefix_sums
from embank.kernels.cpu.encode import encode_rows
from embank.kernels.cpu.fill import fill
from embank.kernels.precisions import PRECISIONS, row_bytes
from embank.kernels.rules import Program, initializer
from embank.stores.entries import Recipe
from embank.table import DTYPES


class Recipes:
    """Makes first weights on the CPU, for any device: every back end gives them the same bits."""

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        self._tables, self._options = np.zeros(len(recipes), TABLE), np.zeros((len(recipes), 2))
        self._programs: list[Program] = []
        for number, (recipe, table) in enumerate(zip(recipes, self._tables, strict=True)):
            rule, self._options[number] = initializer(recipe.initializer())
            self._programs.append(rule.program(recipe.dtype))
            table["dim"], table["dtype"], table["key"] = recipe.dim, recipe.dtype, recipe.key
            table["first_id"], table["id_gap"] = recipe.first_id, recipe.id_step - 1
            table["options"] = self._options[number].ctypes.data
            table["strides"][0] = recipe.dim * DTYPES[recipe.dtype].itemsize

    def weights(self, numbers: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The bytes of row `ids[i]` of recipe `numbers[i]`. The numbers do not fall, and their rows have one size."""
        counts = np.bincount(numbers)
        used = np.flatnonzero(counts)
        tables, starts = self._tables[used], prefix_sums(counts[used])[:-1]
        weights = np.empty((len(ids), tables["strides"][0, 0]), np.uint8)
        tables["rows"], tables["ids"] = counts[used], ids.ctypes.data + 8 * starts
        tables["columns"][:, 0] = weights.ctypes.data + starts * weights.shape[1]
        fill(tables, [self._programs[number] for number in used.tolist()])
        return weights


def weights_by_id(recipe: Recipe) -> Callable[[np.ndarray], np.ndarray]:
    """`Recipes.weights` for one recipe."""
    recipes = Recipes([recipe])
    return lambda ids: recipes.weights(np.zeros_like(ids), ids)


def encoded(weights: np.ndarray, recipe: Recipe, precision: str) -> np.ndarray:
    """The quantized form of rows that `Recipes.weights` gave."""
    code = PRECISIONS.index(precision)
    rows = np.empty((len(weights), row_bytes(recipe.dim, code)), np.uint8)
    if encode_rows(torch.from_numpy(weights).view(DTYPES[recipe.dtype]), code, torch.from_numpy(rows)):
        raise RangeError(f"{precision} cannot hold the rows that {recipe.initializer()} gives")
    return rows
