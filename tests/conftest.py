import os
import tempfile

import pytest
from hypothesis import settings

_STATE_DIRECTORY = tempfile.TemporaryDirectory(prefix="flwr-faaa-state-")
os.environ.update(
    XDG_STATE_HOME=_STATE_DIRECTORY.name,
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    RAY_USAGE_STATS_ENABLED="0",
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from flwr_faaa.engine.cuda.runtime import GpuUnavailableError, get_runtime

        try:
            get_runtime()
        except GpuUnavailableError as error:
            pytest.skip(str(error))
