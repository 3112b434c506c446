import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import stores
from tests.support.stores import store  # noqa: F401

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["JAX_PLATFORMS"] = "cpu"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run what needs the heavy judges and servers")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "judges" and not config.getoption("--full") else None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session", autouse=True)
def _servers():
    with stores.running:
        yield
