"""The stated limits. Past one, input is refused with a message that names it."""

MAX_LENGTH = 1 << 20
"""Rows in one sequence."""

MAX_LENGTHS = 10_000_000
"""Lengths in one file or workload."""

MAX_BATCH_SIZE = 1 << 20
MAX_BATCH_SIZES = 64
"""Different sizes that `batch_size` may name."""

MAX_FILE_BYTES = 1 << 30
"""A length, workload or schedule file, unpacked."""

MAX_BODY_BYTES = 64 << 20
"""One HTTP request."""

MAX_UPLOAD_BYTES = 16 << 20
"""One library that a board has built."""

MAX_BOARDS_FOR_A_TOKEN = 1024
MAX_PRIORITY = 100
MAX_TRIALS = 100_000
MAX_JOB_SECONDS = 30 * 24 * 3600
MAX_THREADS = 1024
MAX_PAGE = 1000
"""Items in one page of a list."""
