"""A Qwen3-MoE with random weights, for running a real server with nothing to download."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

# The least that vLLM's low-latency backends take without padding it.
HIDDEN = 2048
MAX_TOKENS = 512


def new(device: str, **shape: float) -> Any:
    """In BF16. `shape` has fields of Hugging Face's configuration."""
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        hidden_size=HIDDEN, max_position_embeddings=MAX_TOKENS, norm_topk_prob=True, **shape
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save(model: Any, folder: Path) -> None:
    """With a tokenizer, whose words are t0, t1 and so on."""
    model.save_pretrained(folder)
    words = {f"t{token}": token for token in range(model.config.vocab_size)}
    vocabulary = {"type": "WordLevel", "vocab": words, "unk_token": "t0"}
    tokenizer = {"version": "1.0", "model": vocabulary, "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": []}))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
