"""A paged batch's keys and values, as a program without pages would hold them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.ops.samples import aligned_empty

CACHES = {"k": "k_cache", "v": "v_cache"}


def contiguous(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arguments of `attention` with `cross`, from those of `paged_attention`."""
    offsets, page_size = arrays["kv_offsets"], arrays["k_cache"].shape[1]
    owners = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    pages, places = np.divmod(np.arange(offsets[-1]) - offsets[owners], page_size)
    slots = arrays["block_table"][owners, pages] * page_size + places
    result = {name: each for name, each in arrays.items() if name not in (*CACHES.values(), "block_table")}
    for name, cache in CACHES.items():
        rows = arrays[cache].reshape(-1, *arrays[cache].shape[2:])
        # In its default mode, `take` fills a buffer of its own first.
        result[name] = rows.take(slots, 0, aligned_empty((len(slots), *rows.shape[1:]), rows.dtype), mode="clip")
    return result
