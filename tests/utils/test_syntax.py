import gc
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from etude.utils.syntax import syntax_tree


class Garbage:
    """Lets another thread run when it is collected, and leaves more of its kind."""

    def __init__(self, left):
        self.cycle, self.left = self, left

    def __del__(self):
        time.sleep(0.001)
        if self.left:
            Garbage(self.left - 1)


def test_threads_can_parse_at_once(request):
    def statements(depth):
        Garbage(2)
        return statements(depth - 1) if depth else len(syntax_tree("x = [1 + f(2)]\n" * 500).body)

    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(statements, range(8))) == [500] * 8
