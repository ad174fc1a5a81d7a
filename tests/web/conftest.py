import pytest

from tests.conftest import _unavailable
from tests.web.browser import chromium, find_chromium


@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        _unavailable("Chromium is not on the PATH")
    with chromium() as browser:
        yield browser
