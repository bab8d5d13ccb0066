"""PyTorch's ways to compute an operator on a GPU. Padding, masks and offsets are made beforehand, and are not timed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from measure.bench.peers.torch_linear import ACTIVATIONS

Operator = Mapping[str, Any]
Tensors = Mapping[str, Any]
Prepared = tuple[Callable[[], Any], Callable[[Any], Any]]
"""The call to time, and what turns its result into our layout."""
Peer = Callable[[Operator, Tensors], Prepared]


def peers_of(operator: Operator) -> dict[str, Peer]:
    """By name. `operator` has all its fields."""
    if operator["kind"] != "attention":
        return {} if operator.get("weights") else _PRODUCTS.get(operator["kind"], {})
    if operator["softcap"] or operator["lse"]:  # PyTorch's attention caps no scores, and gives one result.
        return {}
    found: dict[str, Peer] = {"padded": _padded}
    if not operator["window"] and not (operator["causal"] and operator["cross"]):
        found["jagged"] = _jagged
    return found | ({} if operator["dtype"] == "float32" else {"variable-length flash": _flash})


def _same(result: Any) -> Any:
    return result


def _offsets(given: Tensors) -> tuple[Any, Any]:
    return given["offsets"], given.get("kv_offsets", given["offsets"])


def _reach(op: Operator) -> tuple[int | None, int | None]:
    """How many keys a query sees before its own, and after it. None is all of them."""
    before, after = (op["window"] - 1,) * 2 if isinstance(op["window"], int) else op["window"] or (None, None)
    return before, 0 if op["causal"] else after


def _padded(op: Operator, given: Tensors) -> Prepared:
    def pad(packed: Any, lengths: Any) -> Any:
        padded = torch.nn.utils.rnn.pad_sequence(list(packed.split(lengths.tolist())), batch_first=True)
        return padded.transpose(1, 2).contiguous()

    queries, keys = (offsets.diff() for offsets in _offsets(given))
    q, k, v = pad(given["q"], queries), pad(given["k"], keys), pad(given["v"], keys)
    i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
    own, mask = i + (keys - queries)[:, None, None, None], j < keys[:, None, None, None]
    before, after = _reach(op)
    if before is not None:
        mask = mask & (j >= own - before)
    if after is not None:
        mask = mask & (j <= own + after)
    # Padding comes after every real token, so a plain causal mask hides it, and the flash kernel can be used.
    plain = op["causal"] and not op["window"] and not op["cross"]
    bias = torch.zeros(mask.shape, dtype=q.dtype, device=q.device).masked_fill(~mask, -torch.inf)
    options = {"is_causal": True} if plain else {"attn_mask": bias}
    groups = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    call = functools.partial(functional.scaled_dot_product_attention, q, k, v, scale=op["scale"], **options)
    return call, lambda result: result.transpose(1, 2)[i[:, 0] < queries[:, None]]


def _jagged(op: Operator, given: Tensors) -> Prepared:
    def nest(packed: Any, offsets: Any) -> Any:
        ends = {"min_seqlen": int(offsets.diff().min()), "max_seqlen": int(offsets.diff().max())}
        packed = packed.repeat_interleave(op["heads"] // packed.shape[1], 1)
        return torch.nested.nested_tensor_from_jagged(packed, offsets, **ends).transpose(1, 2)

    ours, theirs = _offsets(given)
    q, k, v = nest(given["q"], ours), nest(given["k"], theirs), nest(given["v"], theirs)
    call = functools.partial(
        functional.scaled_dot_product_attention, q, k, v, is_causal=op["causal"], scale=op["scale"]
    )
    return call, lambda result: result.transpose(1, 2).values()


def _flash(op: Operator, given: Tensors) -> Prepared:
    from torch.nn.attention.varlen import varlen_attn

    ours, theirs = (offsets.int() for offsets in _offsets(given))
    arguments = (given["q"], given["k"], given["v"], ours, theirs, int(ours.diff().max()), int(theirs.diff().max()))
    options = {"scale": op["scale"], "window_size": tuple(-1 if side is None else side for side in _reach(op))}
    options |= {"enable_gqa": True} if given["k"].shape[1] != op["heads"] else {}
    return functools.partial(varlen_attn, *arguments, **options), _same


def _linear(op: Operator, given: Tensors) -> Prepared:
    activation = ACTIVATIONS[op["activation"]]
    return lambda: activation(functional.linear(given["x"], given["weight"], given.get("bias"))), _same


def _products(pairs: list[tuple[Any, Any]]) -> Prepared:
    return lambda: [a @ b for a, b in pairs], lambda results: torch.cat([each.reshape(-1) for each in results])


def _grouped_matmul(op: Operator, given: Tensors) -> Prepared:
    spans = itertools.pairwise(given["offsets"].tolist())
    return _products(
        [(given["x"][a:b], weight.T) for (a, b), weight in zip(spans, given["weight"], strict=True) if b > a]
    )


def _grouped_mm(op: Operator, given: Tensors) -> Prepared:
    ends = given["offsets"][1:].int()
    return functools.partial(torch._grouped_mm, given["x"], given["weight"].transpose(1, 2), ends), _same


def _vgemm(op: Operator, given: Tensors) -> Prepared:
    m, n, k = (given[f"{side}_offsets"].diff() for side in "mnk")
    parts = zip(given["a"].split((m * k).tolist()), given["b"].split((k * n).tolist()), m, n, k, strict=True)
    return _products([(a.view(rows, depth), b.view(depth, columns)) for a, b, rows, columns, depth in parts])


def _trmm(op: Operator, given: Tensors) -> Prepared:
    """A dense product, since PyTorch has no triangular one."""
    side = int(given["offsets"][-1])
    square = given["b"].new_zeros(side, side)
    square[tuple(torch.tril_indices(side, side, device=square.device))] = given["a"]
    return _products([(square, given["b"].view(side, side))])


_PRODUCTS: dict[str, dict[str, Peer]] = {
    "linear": {"packed": _linear},
    "grouped_matmul": {"loop": _grouped_matmul, "_grouped_mm": _grouped_mm},
    "vgemm": {"loop": _vgemm},
    "trmm": {"dense": _trmm},
}
