"""The suite's results for both modules, side by side."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from case import SUITE, Case


class Pair(NamedTuple):
    """Two times of the same call."""

    deepep: float
    expertd: float

    @property
    def ratio(self) -> float:
        return self.deepep / self.expertd


class Run:
    """What suite.py wrote for one module."""

    def __init__(self, path: Path, module: str) -> None:
        self._results: dict[Case, dict[int, dict[str, float]]] = {}
        self.setting: dict[str, Any] = {}
        for line in path.read_text().splitlines():
            self.setting = json.loads(line)
            case, results = self.setting.pop("case"), self.setting.pop("results")
            if self.setting["module"] != module:
                raise ValueError(f"{path} has results of {self.setting['module']}, not {module}")
            case["tokens"] = tuple(case["tokens"])
            self._results[Case(**case)] = {result["tokens"]: result for result in results}
        for case in SUITE:
            if case not in self._results and not (case.placement and module == "DeepEP"):
                raise ValueError(f"{path} lacks {case}; run suite.py again")

    def time(self, case: Case, name: str, tokens: int) -> float:
        return self._results[case][tokens][name]


class Comparison:
    def __init__(self, folder: Path) -> None:
        self.deepep = Run(folder / "deepep.jsonl", "DeepEP")
        self.expertd = Run(folder / "expertd.jsonl", "expertd")
        self.gpu: str = self.expertd.setting["gpu"]
        if (other := self.deepep.setting["gpu"]) != self.gpu:
            raise ValueError(f"DeepEP ran on {other}, but expertd on {self.gpu}")
        self.peer = f"DeepEP {self.deepep.setting['version'].removesuffix('.0')}"

    def pair(self, case: Case, name: str, tokens: int) -> Pair:
        theirs = self.deepep.time(replace(case, placement=""), name, tokens)
        return Pair(theirs, self.expertd.time(case, name, tokens))
