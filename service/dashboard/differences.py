"""Where two loop nests differ."""

import difflib
from typing import Any


def mark_differences(one: list[str], other: list[str]) -> list[list[dict[str, Any]]]:
    """Both texts' lines, each marked if the other lacks it. A change of depth alone is no difference."""
    sides = [[{"text": text, "differs": True} for text in lines] for lines in (one, other)]
    matcher = difflib.SequenceMatcher(None, [text.strip() for text in one], [text.strip() for text in other], False)
    for first, second, size in matcher.get_matching_blocks():
        for line in (*sides[0][first : first + size], *sides[1][second : second + size]):
            line["differs"] = False
    return sides
