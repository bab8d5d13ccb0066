"""The stated limits. Past one, input is refused with a message that names it.

What a back end's hardware bounds, such as a GPU's extents, is beside that back end.
"""

# Workloads and their files

MAX_LENGTH = 1 << 20
"""Rows in one sequence of a workload. A call may have longer ones."""

MAX_LENGTHS = 10_000_000
"""Lengths in one file or workload."""

MAX_BATCH_SIZE = 1 << 20
MAX_BATCH_SIZES = 64
"""Different sizes that `batch_size` may name."""

MAX_FILE_BYTES = 1 << 30
"""A length, workload, schedule or export file, unpacked."""

MAX_FIELD_SIZE = 1 << 20
"""An operator's features, heads, groups or window."""

# Expressions

MAX_NAMES = 16
"""Dimensions in an expression, and inputs."""

MAX_RANK = 6
MAX_RANKS = 4096
"""The size of a `topk`'s index."""

MAX_STATEMENTS = 32
MAX_STATEMENT_CHARACTERS = 2000
MAX_DEPTH = 32
MAX_TERMS = 2000
MAX_REDUCTIONS = 32
MAX_INTEGER = 2**31
"""A dimension's size, or a whole number in a statement."""

# Bundles and models

MAX_UNPACKED_BYTES = 1 << 30
"""An operator's bundle."""

MAX_UNPACKED_MODEL_BYTES = 9 << 30
"""A model's bundle, or the zip of a model's folder: 8 GiB of weights, and room for the rest."""

MAX_MODEL_BYTES = MAX_UNPACKED_MODEL_BYTES
"""An uploaded model."""

MAX_CALIBRATION_BYTES = 64 << 20
MAX_TEXTS_BYTES = 64 << 20
"""A file of texts for a model, unpacked."""
FEWEST_TEXTS = 32
"""Different texts, for a job with a quality: half to search on, and half to confirm with."""
MAX_IMPORT_SECONDS = 1800

# The service

MAX_BODY_BYTES = 64 << 20
"""One HTTP request, other than a model."""

MAX_UPLOAD_BYTES = 16 << 20
"""One library that a board has built."""

MAX_BOARDS_FOR_A_TOKEN = 1024
MAX_JOB_DEVICES = 64
MAX_KNOBS = 4000
"""In a schedule, over all of a model's kernels."""

MAX_LABELS = 64
MAX_LABEL_KEY = 128
MAX_LABEL_VALUE = 512
"""In characters. At 4 bytes each, a key and a value still fit the 2,704 bytes of an entry in PostgreSQL's index."""

MAX_PRIORITY = 100
MAX_TRIALS = 100_000
MAX_JOB_SECONDS = 30 * 24 * 3600
MAX_THREADS = 1024
MAX_PAGE = 1000
"""Items in one page of a list."""
