import pytest

from tests.release.storage import RELEASES


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param
