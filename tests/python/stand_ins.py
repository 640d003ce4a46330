"""What lets a caller's own files run without a GPU, and without the rest of their package."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import torch


class CudaMeansCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == "cuda":
            kwargs = {**kwargs, "device": "cpu"}
        return function(*args, **kwargs)


class PartialPackage:
    """Imports the `real` modules of an installed package from its files, and mocks all others.

    `given` has the attributes that matter of the mocks, by module.
    """

    def __init__(self, package, real, given):
        self._package, self._real, self._given = package, real, given
        self._folder = Path(importlib.util.find_spec(package).origin).parent.parent
        sys.meta_path.insert(0, self)

    def find_spec(self, name, path=None, target=None):
        if name in self._real:
            file = self._folder / f"{name.replace('.', '/')}.py"
            return importlib.util.spec_from_file_location(name, file)
        if name.partition(".")[0] == self._package or name in self._given:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def make_up(attribute):
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            return mock.MagicMock(name=f"{module.__name__}.{attribute}")

        vars(module).update(self._given.get(module.__name__, {}), __getattr__=make_up)

    def create_module(self, spec):
        return None
