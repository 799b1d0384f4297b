"""Deals a batch's ids out to the shards of their tables, and works out how the results come together again.

A *parcel* is those ids of one output row that go to one shard, and it comes back as one vector. Output rows that are
sure to be equal share their parcels. Features are independent, so each is a task.
"""

from typing import Any

import numpy as np

from embank.kernels.arrays import BLOCKS, MEAN, SEGMENT, TURNS_OF_HASH, UNPOOLED, record
from embank.kernels.cpu.index import mix
from embank.kernels.cpu.jit import helper
from embank.kernels.cpu.raw import calloc, free, index_at, inside, item, least, pointer
from embank.kernels.cpu.threads import parallel_for

NO_MEMORY = -2  # as a feature's `fault`

DEAL = record(
    "features",
    "pieces",
    "segments",  # of the output
    "ids",
    "wide_ids",
    "numbers",  # int64 per id: what its table's rule takes, or negative for a bad id
    "offsets",
    "wide_offsets",
    "strict",  # whether no number is negative
    "weighted",
    "unit",  # places count in this many elements
    "twins",  # int32 per output row: the first one that equals it
    # The rest are results. These three are a batch that looks the output up in the vectors that come back,
    "row_offsets",
    "row_places",
    "row_factors",  # or 0 if there is no mean
    # and these one that looks each parcel's gradient up in the output's.
    "parcel_offsets",
    "parcel_places",
    "parcel_factors",
    "homes",  # int64 per parcel: the place of its vector
    "wire",  # for each rank, the lengths of its parcels and then their ids
    "wide_wire",
    "positions",  # int64 per id that is sent: where it is in the batch; or 0 without weights
)

FEATURE = record(
    "rule",
    "shards",
    "bounds",  # the address of each shard's first row, and the end
    "first_piece",
    "pooling",
    "units",  # the dim, in units
    "shares",  # whether equal rows may share. Not if the table counts its ids
    "first_source",  # an output row comes from a bag or, if unpooled, from an id
    "sources",
    "inverse",  # the address of each row's int64 source, or 0 if that is its own number
    "first_row",
    "rows",
    "first_segment",
    "segments",
    "links",  # how many parcels its rows have, shared ones counted each time
    "first_link",
    "fault",  # the first row whose source does not exist, or -1
)

# What one feature sends to one shard. The last five are cursors.
PIECE = record("parcels", "ids", "row", "length", "parcel", "length_at", "id_at", "position_at", "home")


def count_parcels(deal_at: int, features: int, threads: int) -> int:
    return parallel_for(least(threads, features), features, _count, (deal_at,))


def fill_parcels(deal_at: int, features: int, threads: int) -> int:
    return parallel_for(least(threads, features), features, _fill, (deal_at,))


@helper
def _source_of(feature: Any, row: int) -> int:
    return pointer(feature.inverse, np.int64)[row] if feature.inverse else row


@helper
def _ids_of(deal: Any, feature: Any, source: int) -> tuple[int, int]:
    source += feature.first_source
    if feature.pooling == UNPOOLED:
        return source, source + 1
    return index_at(deal.offsets, deal.wide_offsets, source), index_at(deal.offsets, deal.wide_offsets, source + 1)


@helper
def _shard_of(rule: int, shards: int, bounds: Any, scale: float, number: int) -> Any:
    if rule != BLOCKS:
        return np.int64(np.uint32(number) % np.uint32(shards))
    shard = least(np.int64(number * scale), shards - 1)
    while number < bounds[shard]:
        shard -= 1
    while number >= bounds[shard + 1]:
        shard += 1
    return shard


@helper
def _put(array: int, wide: int, at: int, value: int) -> None:
    if wide:
        pointer(array, np.int64)[at] = value
    else:
        pointer(array, np.int32)[at] = value


@helper
def _first_with(memo: Any, mask: int, key: int, row: int) -> int:
    """The first row that came with `key`. The memo has pairs of a key plus one, and a row."""
    slot = np.int64(mix(key)) >> 20 & mask
    while memo[2 * slot] and memo[2 * slot] != key + 1:
        slot = slot + 1 & mask
    if not memo[2 * slot]:
        memo[2 * slot], memo[2 * slot + 1] = key + 1, row
    return memo[2 * slot + 1]


@helper
def _count(index: int, deal_at: int) -> int:
    """Finds the twins, counts what each piece gets, and leaves each row's number of parcels in `row_offsets`."""
    deal = item(deal_at, DEAL, 0)
    feature, numbers = item(deal.features, FEATURE, index), pointer(deal.numbers, np.int64)
    twins = pointer(deal.twins + 4 * feature.first_row, np.int32)
    links = pointer(deal.row_offsets + 8 * feature.first_row, np.int64)
    rule, shards, bounds = feature.rule, feature.shards, pointer(feature.bounds, np.int64)
    scale, whole, slots, total = shards / bounds[shards], shards == 1 and deal.strict != 0, 2, 0
    while slots < 2 * feature.rows * feature.shares:
        slots *= 2
    memo = calloc(slots, 16)
    feature.fault = -1 if memo else NO_MEMORY
    for row in range(feature.rows if memo else 0):
        source, twin, parcels = _source_of(feature, row), row, 0
        if not inside(source, feature.sources):
            feature.fault = row
            break
        start, end = _ids_of(deal, feature, source)
        if feature.shares and end - start == 1 and not deal.weighted and numbers[start] >= 0:
            twin = _first_with(pointer(memo, np.int64), slots - 1, 2 * numbers[start], row)
        elif feature.shares and feature.inverse:
            twin = _first_with(pointer(memo, np.int64), slots - 1, 2 * source + 1, row)
        if twin != row:
            parcels = links[twin]
        elif whole:
            piece, parcels = item(deal.pieces, PIECE, feature.first_piece), int(end > start)
            piece.parcels, piece.ids = piece.parcels + parcels, piece.ids + end - start
        else:
            for at in range(start, end):
                if numbers[at] >= 0:
                    shard = _shard_of(rule, shards, bounds, scale, numbers[at])
                    piece = item(deal.pieces, PIECE, feature.first_piece + shard)
                    new = int(piece.row != row + 1)
                    piece.row, piece.parcels, piece.ids = row + 1, piece.parcels + new, piece.ids + 1
                    parcels += new
        twins[row], links[row], total = twin, parcels, total + parcels
    feature.links = total
    free(memo)
    return int(feature.fault != -1)


@helper
def _fill(index: int, deal_at: int) -> int:
    deal = item(deal_at, DEAL, 0)
    feature, first = item(deal.features, FEATURE, index), 0
    first_parcel = item(deal.pieces, PIECE, feature.first_piece).parcel
    twins, places = pointer(deal.twins + 4 * feature.first_row, np.int32), pointer(deal.row_places, np.int64)
    starts, factors = pointer(deal.row_offsets + 8 * feature.first_row, np.int64), pointer(deal.row_factors, np.float32)
    link = feature.first_link
    for row in range(feature.rows):
        count, starts[row], factor = starts[row], link, np.float32(1)
        if twins[row] != row:
            first = starts[twins[row]]
            for step in range(count):
                places[link + step] = places[first + step]
            factor = factors[first] if deal.row_factors and count else factor
        elif count:
            length = _pack(deal, feature, row, link)
            factor = np.float32(1) / np.float32(length) if feature.pooling == MEAN else factor
        for step in range(count if deal.row_factors else 0):
            factors[link + step] = factor
        link += count
    _turn_round(deal, feature, first_parcel)
    return 0


@helper
def _pack(deal: Any, feature: Any, row: int, link: int) -> int:
    """Puts a row's ids on the wire, and its parcels' numbers at `link`. Returns how many ids there were."""
    numbers, positions = pointer(deal.numbers, np.int64), pointer(deal.positions, np.int64)
    rule, shards, bounds = feature.rule, feature.shards, pointer(feature.bounds, np.int64)
    (start, end), wire, wide, count = _ids_of(deal, feature, _source_of(feature, row)), deal.wire, deal.wide_wire, 0
    if shards == 1 and deal.strict and rule == BLOCKS and not deal.positions:
        piece = _open(deal, feature, feature.first_piece, row, link)
        shift, piece.id_at = piece.id_at - start, piece.id_at + end - start
        _put(wire, wide, piece.length_at - 1, end - start)
        for at in range(start, end):
            _put(wire, wide, at + shift, numbers[at])
        return end - start
    scale = shards / bounds[shards]
    for at in range(start, end):
        number = numbers[at]
        if number >= 0:
            shard = _shard_of(rule, shards, bounds, scale, number)
            piece = item(deal.pieces, PIECE, feature.first_piece + shard)
            if piece.row != -1 - row:
                _open(deal, feature, feature.first_piece + shard, row, link)
                link += 1
            own = number - bounds[shard] if rule == BLOCKS else number // shards
            if rule == TURNS_OF_HASH:
                own = index_at(deal.ids, deal.wide_ids, at)
            piece.length += 1
            _put(wire, wide, piece.id_at, own)
            _put(wire, wide, piece.length_at - 1, piece.length)
            if deal.positions:
                positions[piece.position_at] = at
            piece.id_at, piece.position_at, count = piece.id_at + 1, piece.position_at + 1, count + 1
    return count


@helper
def _open(deal: Any, feature: Any, index: int, row: int, link: int) -> Any:
    """Starts a piece's next parcel."""
    piece = item(deal.pieces, PIECE, index)
    pointer(deal.row_places, np.int64)[link], pointer(deal.homes, np.int64)[piece.parcel] = piece.parcel, piece.home
    piece.row, piece.length, piece.length_at = -1 - row, 0, piece.length_at + 1
    piece.parcel, piece.home = piece.parcel + 1, piece.home + feature.units
    return piece


@helper
def _turn_round(deal: Any, feature: Any, first_parcel: int) -> None:
    """Lists each parcel's rows, by a counting sort. The rows' links then name places, and no longer parcels."""
    starts, places = pointer(deal.row_offsets + 8 * feature.first_row, np.int64), pointer(deal.row_places, np.int64)
    ends, row, link = pointer(deal.parcel_offsets, np.int64), feature.rows, feature.first_link
    end_parcel = item(deal.pieces, PIECE, feature.first_piece + feature.shards - 1).parcel
    for parcel in range(first_parcel, end_parcel):
        ends[parcel] = 0
    for at in range(link, link + feature.links):
        ends[places[at]] += 1
    for parcel in range(first_parcel, end_parcel):
        link += ends[parcel]
        ends[parcel] = link
    for index in range(feature.first_segment + feature.segments - 1, feature.first_segment - 1, -1):
        segment = item(deal.segments, SEGMENT, index)
        start, stride = segment.start // deal.unit, segment.stride // deal.unit
        for bag in range(segment.bags - 1, -1, -1):
            row -= 1
            while link > starts[row]:
                link -= 1
                parcel = places[link]
                places[link], ends[parcel] = pointer(deal.homes, np.int64)[parcel], ends[parcel] - 1
                pointer(deal.parcel_places, np.int64)[ends[parcel]] = start + bag * stride
                if deal.row_factors:
                    pointer(deal.parcel_factors, np.float32)[ends[parcel]] = pointer(deal.row_factors, np.float32)[link]
