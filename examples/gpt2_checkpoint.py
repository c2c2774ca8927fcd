"""Loads a pretrained GPT-2 from the Hugging Face hub or a folder, or exits with the reason."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
import jax.numpy as jnp
import safetensors
from tokenizers import Tokenizer

from examples.gpt2 import Config, Weights, weight_shapes

T = TypeVar("T")

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# A checkpoint that changes one of these would load, and then give wrong text.
FIXED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def load_config(model: str) -> Config:
    def parse(path: Path) -> Config:
        settings = json.loads(path.read_bytes())
        for name, expected in FIXED_SETTINGS.items():
            if settings.get(name, expected) != expected:
                raise ValueError(f"{name} is {settings[name]!r}, but GPT-2's is {expected!r}")
        return Config(
            layers=settings["n_layer"],
            heads=settings["n_head"],
            width=settings["n_embd"],
            context=settings["n_positions"],
            vocabulary=settings["vocab_size"],
            end_token=settings["eos_token_id"],
            norm_epsilon=settings["layer_norm_epsilon"],
        )

    return read(model, "config.json", parse)


def load_tokenizer(model: str) -> Any:
    def parse(path: Path) -> Any:
        tokenizer: Any = Tokenizer.from_file(str(path))
        # From version 1 of the library, only a compiled tokenizer encodes and decodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    return read(model, "tokenizer.json", parse)


def load_weights(model: str, config: Config) -> Weights:
    def parse(path: Path) -> Weights:
        weights = {}
        with safetensors.safe_open(path, "numpy") as file:
            prefix = "transformer." if "transformer.wte.weight" in set(file.keys()) else ""
            for name, shape in weight_shapes(config).items():
                stored = file.get_tensor(prefix + name)
                if stored.shape != shape:
                    raise ValueError(f"{name} is shaped {stored.shape}, not {shape}")
                weights[name] = jnp.asarray(stored, jnp.float32)
        return weights

    return read(model, "model.safetensors", parse)


def read(model: str, name: str, parse: Callable[[Path], T]) -> T:
    path = locate(model, name)
    try:
        return parse(path)
    except KeyError as error:
        sys.exit(f"Cannot use {name} of {model}: it has no {error}.")
    except Exception as error:  # tokenizers raises nothing narrower
        sys.exit(f"Cannot use {name} of {model}: {error}.")


def locate(model: str, name: str) -> Path:
    """The file in the folder `model`, or else in the hub's cache, after a download if need be."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if not (folder / name).is_file():
            sys.exit(
                f"The folder {folder} has no {name}. "
                "It needs config.json, tokenizer.json and model.safetensors."
            )
        return folder / name
    if not HUB_NAME.fullmatch(model):
        sys.exit(f"There is no folder {model}. Name a folder, or a model on the Hugging Face hub.")
    try:
        return Path(huggingface_hub.hf_hub_download(model, name))
    except Exception as error:  # the hub's client passes on those of whichever transport it uses
        raise SystemExit(
            f"There is no folder {model}, and its {name} could not be downloaded from the "
            f"Hugging Face hub. Check the name and the connection.\n{error}"
        ) from error
