import gc
import os
from pathlib import Path

# Before torch and the hub's client read them. Tests download nothing, and run one to a core.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")
# JAX's programs here take longer to optimise than to run.
os.environ.update(JAX_DISABLE_MOST_OPTIMIZATIONS="1")
# Without a GPU, Triton's kernels run in its interpreter.
os.environ.update(TRITON_INTERPRET=str(int(os.environ.get("ETUDE_TEST_DEVICE", "cpu") == "cpu")))

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
gc.set_threshold(50_000)  # A full collection walks all of torch, transformers and JAX.


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "kernels").symlink_to(cache.mkdir("kernels"))  # So that they are compiled once.
    monkeypatch.setenv("ETUDE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("etude.clients.retries.FIRST_WAIT_SECONDS", 0)


@pytest.fixture
def shared():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture
def isolated():
    from etude import EtudeError
    from etude.sandbox import Sandbox

    try:
        Sandbox().check()
    except EtudeError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True, scope="session")
def compiled_once(tmp_path_factory):
    """Not in each test's own cache, so that JAX compiles PPO once for all of them."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path_factory.mktemp("jax"))
