import logging

import pytest


@pytest.fixture
def said(caplog):
    """What `export` would have printed so far."""
    caplog.set_level(logging.INFO, "edgevid")
    return lambda: caplog.text


@pytest.fixture
def path(tmp_path):
    return tmp_path / "theirs.pth"
