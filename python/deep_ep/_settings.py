"""What a Buffer takes from the environment, since its callers know only DeepEP's arguments."""

from __future__ import annotations

import os

import expertd

ROUND_ONCE = "EXPERTD_ROUND_ONCE"

# The first is the default.
_CHOICES = {ROUND_ONCE: ("0", "1")}


def read() -> dict[str, str]:
    return {name: os.environ.get(name) or choices[0] for name, choices in _CHOICES.items()}


def check(settings: dict[str, str]) -> None:
    for name, text in settings.items():
        if text not in _CHOICES[name]:
            raise expertd.ArgumentError(f"{name} is {text!r}; it must be one of {_CHOICES[name]}")
