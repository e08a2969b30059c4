import pytest

from feedline.vision import _turbo


@pytest.fixture(params=["turbojpeg", "pillow"])
def decoder(request, monkeypatch):
    """Runs a test with region decoding, and as on a platform that has no wheel for it."""
    if request.param == "pillow":
        monkeypatch.setattr(_turbo, "library", lambda: None)
    elif _turbo.library() is None:
        pytest.skip("no turbojpeg wheel")
    return request.param
