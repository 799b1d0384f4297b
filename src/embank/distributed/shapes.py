"""What the dealing of a batch takes from its form alone: where each feature's rows come from, and where they go."""

from typing import NamedTuple

import numpy as np

from embank.engine.schema import BatchShape, Schema
from embank.kernels.arrays import SUM, UNPOOLED, Layout, prefix_sums


class Shape(NamedTuple):
    """The layouts and feature records of one form of batch.

    Attributes:
        batch: The batch's own layout.
        output: That of a batch with a bag for each row of the output, and a table for each feature.
        features: `FEATURE` records.
        inverse_at: Where each feature starts in what `Schema.expand` gave.
    """

    batch: Layout
    output: Layout
    features: np.ndarray
    inverse_at: np.ndarray


def shape_of(schema: Schema, template: np.ndarray, form: BatchShape) -> Shape:
    batch, features = schema.layout(form), template.copy()
    sources = batch.segments[::-1]  # so that a feature's first segment is the last to be assigned
    unpooled = sources["pooling"] == UNPOOLED
    features["first_source"][sources["feature"]] = np.where(unpooled, sources["first_id"], sources["first_bag"])
    np.add.at(features["sources"], sources["feature"], _rows_in(sources))

    output = schema.expansion(form, batch)[1] if form.expanded else batch
    segments = output.segments.copy()
    segments["bags"], segments["table"] = _rows_in(segments), segments["feature"]
    segments["pooling"], segments["ids"], segments["first_bag"] = SUM, -1, prefix_sums(segments["bags"])[:-1]
    np.add.at(features["rows"], segments["feature"], segments["bags"])
    np.add.at(features["segments"], segments["feature"], 1)
    features["first_row"], features["first_segment"] = (prefix_sums(features[n])[:-1] for n in ("rows", "segments"))
    inverse_at = prefix_sums(np.array(form.expanded or [0] * form.features))[list(form.order or range(form.features))]
    return Shape(batch, Layout(segments, int(features["rows"].sum()), output.shape), features, inverse_at)


def _rows_in(segments: np.ndarray) -> np.ndarray:
    return np.where(segments["pooling"] == UNPOOLED, segments["ids"], segments["bags"])
