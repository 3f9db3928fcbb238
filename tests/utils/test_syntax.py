import gc
import time
from concurrent.futures import ThreadPoolExecutor

from etude.utils.syntax import syntax_tree


def test_threads_can_parse_at_once():
    def let_another_thread_run(*_):
        time.sleep(0.0001)

    def statements(depth):
        return statements(depth - 1) if depth else len(syntax_tree("x = [1 + f(2)]\n" * 200).body)

    gc.callbacks.append(let_another_thread_run)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(statements, range(16))) == [200] * 16
    finally:
        gc.callbacks.remove(let_another_thread_run)
