import pytest

from cudaep.schedule import convolution


@pytest.fixture(params=["small", "large"])
def convolution_size(request, monkeypatch):
    """Gives small tensors to the kernels for large ones too."""
    if request.param == "large":
        monkeypatch.setattr(convolution, "is_small", lambda *_: 0)
