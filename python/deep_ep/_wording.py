"""The library's errors in DeepEP's terms, so that they name the arguments that the caller gave."""

from __future__ import annotations

import re
from collections.abc import Mapping

import expertd
from deep_ep._sizes import MAX_TOKENS, MAX_TOPK

# Ids out of range, by which a rank fails a dispatch on all ranks without the host's knowledge.
MISCOUNTED = -(1 << 30)
TOO_MANY_RANKS = MISCOUNTED - 1

_DECODE_MAXIMUM = "`num_max_dispatch_tokens_per_rank`"
_ELASTIC_MAXIMUM = "`num_max_tokens_per_rank`"

_SIGNALS = {
    MISCOUNTED: "`num_tokens_per_rank` of {} does not count its `is_token_in_rank`",
    TOO_MANY_RANKS: (
        "`is_token_in_rank` of {} sends a token to too many ranks that its `topk_idx` does not "
        f"name; those ranks and the top-k may be {MAX_TOPK} together"
    ),
}
_BAD_ID = re.compile(r"token \d+ of (.*) has the expert id (-?\d+);.*")
_MISMATCH = re.compile(
    r"(?<=ranks disagree: )(.+?) is (.+?) on (rank \d+), and (.+?) on (rank \d+)"
)
_COUNTS_ALONE = re.compile(r"operation is (count|dispatch) on rank \d+, and (count|dispatch) on")
_CAPACITY = re.compile(r"its capacity is (\d+)")
_WINDOW = re.compile(r"disagree on `(slot_bytes|policy)`")


def topk_as_max_tokens(topk: int) -> int:
    """A dispatch by layout pads its ids to one width, so this tells its peers their own width."""
    return MAX_TOKENS - topk


Meaning = Mapping[str, str]
"""The values of DeepEP's arguments that lead to one value of a field of the library's."""

_OTHER = "any other value"
_NO_CAST = {"`use_fp8`": "False", "`use_nvfp4`": "False"}
_PLAIN, _SCALED = {"`x`": "one tensor"}, {"`x`": "a tuple with scales"}
_PREFILL, _DECODE = {"the call": "a high-throughput one"}, {"the call": "a low-latency one"}
_BUFFER: dict[tuple[str, str], Meaning] = {
    ("layout", "token"): _PREFILL,
    ("layout", "expert"): _DECODE,
    ("format", "BF16"): _NO_CAST | _PLAIN,
    ("format", "FP8"): _SCALED,
    ("format", "cast FP8"): {"`use_fp8`": "True", "`round_scale`": "False"},
    ("format", "cast FP8 with power-of-two scales"): {"`use_fp8`": "True", "`round_scale`": "True"},
    ("format", "cast NVFP4"): {"`use_fp8`": "False", "`use_nvfp4`": "True"},
    ("max_tokens", "0"): _PREFILL | {"`num_worst_tokens`": "0", "`topk_idx`": "given"},
    ("max_tokens", str(topk_as_max_tokens(0))): _PREFILL | {"`topk_idx`": "None"},
    **{
        ("max_tokens", str(topk_as_max_tokens(topk))): _PREFILL
        | {"`num_worst_tokens`": "above 0", "`topk_idx`": f"{topk} wide"}
        for topk in range(1, MAX_TOPK + 1)
    },
    ("max_tokens", _OTHER): _DECODE,
    ("topk", str(MAX_TOPK)): {"`topk_idx`": f"None, or {MAX_TOPK} wide"},
    ("topk", _OTHER): {"`topk_idx`": "{} wide"},
}
_ELASTIC: dict[tuple[str, str], Meaning] = {
    ("the operation", "count"): {"`do_cpu_sync`": "True"},
    ("the operation", "dispatch"): {"`do_cpu_sync`": "False"},
    ("layout", "token"): {"`do_expand`": "False"},
    ("layout", "expanded"): {"`do_expand`": "True"},
    ("format", "BF16"): _PLAIN | {"the type of `x`": "bfloat16"},
    ("format", "bytes"): _PLAIN | {"the type of `x`": "another"},
    ("format", "FP8"): _SCALED,
}
_FIELDS = {
    "hidden": "the hidden size of `x`",
    "experts": "`num_experts`",
    "topk": "the top-k of `topk_idx`",
    "scale_words": "the width of the scales in `x`",
    "the handle's dispatch": "the dispatch of `handle`",
    "the handle's origin": "the buffer or reset from which `handle` comes",
    "weights": "`topk_weights`",
    "x_weights": "`topk_weights`",
}
_ARGUMENTS = {
    "`ids`": "`topk_idx`",
    "`weights`": "`topk_weights`",
    "`row_weights`": "`topk_weights`",
    "`biases`": "`bias`",
    "`experts`": "`num_experts`",
    "`alignment`": "`expert_alignment`",
    "`capacity`": "`num_worst_tokens`",
    "`sms`": "`num_sms`",
    "`tensor`": "`t`",
}


def is_about_an_id(error: expertd.Error) -> bool:
    return _BAD_ID.search(str(error)) is not None


def is_about_a_window(error: expertd.Error) -> bool:
    """Whether a join has failed because the ranks asked for different windows."""
    return _WINDOW.search(str(error)) is not None


def for_buffer(message: str) -> str:
    if (bad := _BAD_ID.search(message)) and int(bad[2]) in _SIGNALS:
        return message[: bad.start()] + _SIGNALS[int(bad[2])].format(bad[1])
    return _reword(message, _BUFFER, _DECODE_MAXIMUM)


def for_elastic(message: str) -> str:
    changed = "has a `topk_idx` that the caller has changed in a way that this call cannot follow"
    message = message.replace("is not one that a dispatch has filled", changed)
    message = message.replace("state the most rows in `capacity`", "pass `do_cpu_sync=False`")
    return _reword(message, _ELASTIC, _ELASTIC_MAXIMUM)


def _reword(message: str, meanings: Mapping[tuple[str, str], Meaning], max_tokens: str) -> str:
    def mismatch(match: re.Match[str]) -> str:
        field, ours, rank, theirs, peer = match.groups()
        other = meanings.get((field, _OTHER), {})
        here, there = meanings.get((field, ours), other), meanings.get((field, theirs), other)
        for name, value in here.items():
            if there.get(name, value) != value:
                ours, theirs = value.format(ours), there[name].format(theirs)
                return f"{name} is {ours} on {rank}, and {theirs} on {peer}"
        return f"{_FIELDS.get(field, field)} is {ours} on {rank}, and {theirs} on {peer}"

    if _COUNTS_ALONE.search(message):
        message += "; or else one of the two calls has raised an error of its own after its count"
    message = _MISMATCH.sub(mismatch, message)
    capacity = "`num_worst_tokens` is {}" if meanings is _BUFFER else "`handle` has room for {}"
    if message.startswith("combine"):
        capacity = "`x` has {}"
    message = _CAPACITY.sub(lambda match: capacity.format(match[1]), message)
    message = re.sub(r"`\w+`", lambda name: _ARGUMENTS.get(name[0], name[0]), message)
    if "was refused" in message:
        max_tokens = f"max_tokens ({max_tokens})"
    return re.sub(r"`?\bmax_tokens\b`?", max_tokens, message)
