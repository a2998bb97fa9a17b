import pytest

from tests.delivery.stage import Stage
from tests.live.conftest import no_proxy, refusing, server

__all__ = ["no_proxy", "refusing", "server"]


@pytest.fixture
def stage():
    with Stage() as camera:
        yield camera
