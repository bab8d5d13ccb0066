"""What a result gained, for people to read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from service.cli.output import duration

_LABELS = {"padded": "over padding", "onnxruntime": "over ONNX Runtime", "pytorch": "over PyTorch"}
_WHOSE = {"padded": "when each batch is padded to its longest"}


def gain_rows(found: Mapping[str, Any], seconds: float) -> list[tuple[str, str]]:
    """`found` is a job's result or a best, whose time is `seconds`. A service of release 0.1.0 gives no gains."""
    baselines, reasons, rows = found.get("baselines", {}), found.get("not_measured", {}), []
    for name, label in _LABELS.items():
        if name in baselines:
            theirs = f"{duration(baselines[name], found['timing'])} {_WHOSE.get(name, 'at its best')}"
            rows.append((label, f"{baselines[name] / seconds:.2f}x, against {theirs}"))
        elif name in reasons:
            rows.append((label, f"not measured: {reasons[name]}"))
    if found.get("peak_share") is not None:
        rows.append(("share of peak", f"{found['peak_share']:.0%} of what this device's arithmetic and memory allow"))
    elif "peak_share" in reasons:
        rows.append(("share of peak", f"not measured: {reasons['peak_share']}"))
    return rows
