import json
from dataclasses import dataclass

import onnx
import pytest

from cudaep.cli.main import main
from tests.cli.files import scaling


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cudaep(capsys, tmp_path, monkeypatch):
    """The command, in a folder with scale.onnx."""
    monkeypatch.chdir(tmp_path)
    onnx.save(scaling(), "scale.onnx")

    def run(*words):
        try:
            code = main(list(map(str, words)))
        except SystemExit as exit:
            code = exit.code
        return Result(code, *capsys.readouterr())

    return run
