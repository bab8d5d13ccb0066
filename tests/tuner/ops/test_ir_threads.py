import subprocess
import sys

PROGRAM = """
import sys
from concurrent.futures import ThreadPoolExecutor
from tuner.ops.ir import Apply, Index, Read, free_indices

def nested(first):
    term = Index("i")
    for depth in range(first, first + 20):
        term = Read("x", (term,)) if depth % 2 else Apply("neg", (term,))
    return free_indices(term)

sys.setswitchinterval(1e-6)
with ThreadPoolExecutor(4) as threads:
    assert set(threads.map(nested, range(2000))) == {frozenset("i")}
"""


def test_threads_that_look_at_nested_terms_do_not_wait_for_each_other():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=30)
