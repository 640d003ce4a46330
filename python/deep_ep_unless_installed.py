"""Becomes expertd's `deep_ep`. The wheel installs this file as deep_ep.py.

Python prefers a package to a module of the same name beside it. So an installed DeepEP is what
`import deep_ep` gives, except under `expertctl run`, and neither touches the other's files.
"""

import importlib.util
import sys
from pathlib import Path


def _load() -> None:
    path = Path(__file__).with_name("expertd") / "dropins" / "deep_ep" / "__init__.py"
    spec = importlib.util.spec_from_file_location("deep_ep", path)
    assert spec is not None and spec.loader is not None
    sys.modules["deep_ep"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["deep_ep"])


_load()
