"""What a Buffer takes from the environment, since its callers know only DeepEP's arguments."""

from __future__ import annotations

import os
from typing import Literal

import expertd

ROUND_ONCE = "EXPERTD_ROUND_ONCE"

# The first is the default.
_CHOICES = {ROUND_ONCE: ("0", "1")}


def read() -> dict[str, str]:
    return {name: os.environ.get(name) or choices[0] for name, choices in _CHOICES.items()}


def order(settings: dict[str, str]) -> Literal["round_once", "biases_last"]:
    return "round_once" if settings[ROUND_ONCE] == "1" else "biases_last"


def check(settings: dict[str, str]) -> None:
    for name, text in settings.items():
        if text not in _CHOICES[name]:
            raise expertd.ArgumentError(f"{name} is {text!r}; it must be one of {_CHOICES[name]}")
