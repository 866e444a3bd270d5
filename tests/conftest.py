import gc
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

# Set before JAX starts: never probe for accelerators, and simulate devices for the mesh tests.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Tests compile much and compute little, so they ask XLA for no optimisation.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know
    os.environ["XLA_FLAGS"] += (
        " --xla_cpu_use_fusion_emitters=false --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
        " --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
    )
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
# On several threads, PyTorch's first cosine can be wrong by 1e-4: pytorch/pytorch#188792.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
# Tracing makes millions of objects that JAX's caches keep, and each collection walks them all.
gc.set_threshold(200_000, 20, 100)
# All workers, and the commands that tests start, share compiled programs. So do later runs.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache/compiled")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
_STORE = tempfile.TemporaryDirectory()
os.environ["RAGEN_JAX_DATA_CACHE"] = _STORE.name


_DATA = os.environ.get("RAGEN_JAX_TEST_DATA")  # CONTRIBUTING.md says what that folder holds


def pytest_collection_modifyitems(items):
    """Tests on other projects' files run on request. Each has a counterpart on files of ours."""
    if not _DATA:
        items[:] = [x for x in items if not {"reference", "samples"} & set(x.fixturenames)]


@pytest.fixture(scope="module", autouse=True)
def _forget_programs():
    """Or a worker would hold every file's compiled programs and models: over 8 GB."""
    yield
    import jax  # not before the variables above are set

    jax.clear_caches()
    gc.collect()


@pytest.fixture(scope="session")
def reference():
    return Path(_DATA, "reference")


@pytest.fixture(scope="session")
def samples():
    return Path(_DATA, "data")
