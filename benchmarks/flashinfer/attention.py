"""What the families of attention share: the batch, the pages, and the statements after the scores.

The built-in operators do not fit. These definitions take the scale at the call, and give `lse` in base 2.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.flashinfer.case import Case, Fields, as_stored, expression, offsets_of
from benchmarks.flashinfer.definition import Definition
from ragtune.runtime.arrays import Array

SCALE = 0.11
LOG2_E = math.log2(math.e)
_KEYS = np.array([150, 64, 0, 1, 37, 9])
"""They end inside a page of 64, at its end, and before any."""
_PREFILL_QUERIES = np.array([70, 64, 2, 1, 5, 0])


@dataclass(frozen=True)
class Batch:
    """Inputs for a definition, and how an expression finds key `j` in them."""

    inputs: dict[str, Array]
    arguments: Fields
    """The offsets, and any table of pages."""
    dims: Fields
    tables: Fields
    key_dims: str
    """The first dimensions of the keys and the values."""
    key: str
    """Their subscripts."""


def ragged_batch(definition: Definition, rng: np.random.Generator) -> Batch:
    queries, keys = offsets_of(_PREFILL_QUERIES), offsets_of(_KEYS)
    axes = {"total_q": queries[-1], "total_kv": keys[-1]}
    inputs = definition.draw(rng, axes, qo_indptr=queries, kv_indptr=keys, sm_scale=SCALE)
    return Batch(inputs, {"offsets": inputs["qo_indptr"], "kv_offsets": inputs["kv_indptr"]}, {}, {}, "j", "j")


def paged_batch(definition: Definition, rng: np.random.Generator) -> Batch:
    size = definition.sizes["page_size"]
    inputs = _paged_inputs(definition, rng)
    offsets = inputs.get("qo_indptr", np.arange(len(_KEYS) + 1))
    dims: Fields = {"n": {"typical": 1000}, "t": size}
    if size == 1:
        arguments = {"offsets": offsets, "kv_offsets": inputs["kv_indptr"], "kv_indices": inputs["kv_indices"]}
        tables: Fields = {"kv_indices": {"dims": ["j"], "index_into": "n"}}
        return Batch(inputs, arguments, dims, tables, "nt", "kv_indices[j],0")
    pages = np.diff(inputs["kv_indptr"])
    table = np.full((len(pages), pages.max()), -1)
    table[np.arange(pages.max()) < pages[:, None]] = inputs["kv_indices"]
    lengths = np.where(pages, (pages - 1) * size + inputs["kv_last_page_len"][: len(pages)], 0)
    arguments = {"offsets": offsets, "kv_offsets": offsets_of(lengths), "table": table}
    dims["m"] = {"typical": 16}
    return Batch(inputs, arguments, dims, {"table": page_table(size)}, "nt", f"table[b,j // {size}],j % {size}")


def page_table(size: int) -> Fields:
    return {"dims": ["b", "m"], "index_into": "n", "pages": {"of": "j", "size": size}}


def _paged_inputs(definition: Definition, rng: np.random.Generator) -> dict[str, Array]:
    size = definition.sizes["page_size"]
    pages, last = -(-_KEYS // size), (_KEYS - 1) % size + 1
    if "kv_last_page_len" in definition.inputs and definition.inputs["kv_last_page_len"].axes == ("len_indptr",):
        last = np.append(last, 0)
    axes = {"batch_size": len(_KEYS), "total_q": _PREFILL_QUERIES.sum(), "num_pages": pages.sum() + 3}
    given: dict[str, Any] = {
        "qo_indptr": offsets_of(_PREFILL_QUERIES),
        "kv_indptr": offsets_of(pages),
        "kv_indices": rng.permutation(axes["num_pages"])[: pages.sum()],
        "kv_last_page_len": last,
    }
    return definition.draw(rng, axes, sm_scale=SCALE, **given)


def attention_case(definition: Definition, batch: Batch, dims: Fields, inputs: Fields, score: str, value: str) -> Case:
    """`score` is a term in `i`, `h` and `j`, and `value` one in `j`, `h` and `d`."""
    mask = ", j <= i + len(j) - len(i)" if "qo_indptr" in definition.inputs else ""
    inputs = {**inputs, "sm_scale": ""}
    operator = expression(
        definition,
        {"i": "offsets", "j": "kv_offsets", "h": definition.sizes["num_qo_heads"], **batch.dims, **dims},
        {**inputs, **batch.tables},
        [
            f"s[h,i,j] = ({score}) * sm_scale",
            f"p[h,i,j] = softmax(j, s[h,i,j]{mask})",
            f"output[i,h,d] = sum(j, p[h,i,j] * {value}{mask})",
            f"lse[i,h] = logsumexp(j, s[h,i,j]{mask}) * {LOG2_E!r}",
        ],
    )
    return Case(operator, batch.inputs, {**as_stored(batch.inputs, inputs), **batch.arguments})
