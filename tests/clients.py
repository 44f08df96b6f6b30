"""Other people's software, which tests use where it is installed. With CUDAEP_REQUIRE_CLIENTS set, it must be."""

import importlib
import importlib.util
import os

import pytest


def lacking(what):
    (pytest.fail if os.environ.get("CUDAEP_REQUIRE_CLIENTS") else pytest.skip)(what)


def require(*packages):
    for package in packages:
        if importlib.util.find_spec(package) is None:
            lacking(f"{package} is not installed: see scripts/install-clients")


def client(module):
    require(module.partition(".")[0])
    return importlib.import_module(module)
