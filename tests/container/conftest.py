import functools

import pytest

from tests.support import images
from tests.support.waiting import until


@pytest.fixture(scope="session")
def build_image(tmp_path_factory):
    return functools.cache(lambda runtime: images.build(runtime, tmp_path_factory.mktemp(runtime)))


@pytest.fixture(params=["apptainer", "enroot"])
def runtime(request, monkeypatch, tmp_path_factory):
    images.require(request.param)
    # As for any user but root. Root itself may lack capabilities that Apptainer would ask for, as in a CI container.
    monkeypatch.setenv("APPTAINER_USERNS", "1")
    for name in ("RUNTIME", "DATA", "CACHE"):
        monkeypatch.setenv(f"ENROOT_{name}_PATH", str(tmp_path_factory.mktemp("enroot")))
    return request.param


@pytest.fixture
def container(runtime, build_image):
    """A job's `container` key. Afterwards, nothing may still be serving the image."""
    image = build_image(runtime)
    earlier = images.servers_of(image)
    yield {"image": str(image), "mounts": list(images.PYTHON_MOUNTS)}
    until(lambda: images.servers_of(image) <= earlier, 30)
