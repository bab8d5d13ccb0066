"""Positions in the arrays of 64-bit integers that generated code shares with driver.c."""

PACKED_BYTES, SHARED_BYTES, THREAD_BYTES, PACKED_AT, SHARED_AT, BALANCE, TASKS_PER_THREAD = range(7)
ACTIVE, LINEAR_OFFSETS, LONGEST, MOST_SEGMENTS, LAUNCHES, GROUPS = range(7, 13)
STATE_SLOTS = 8192
GROUP, FIRST, LAST, FIRST_PIECE, LAST_PIECE, TASK_SCRATCH = range(6)
BALANCES = ("in_order", "longest_first", "equal_cost")
