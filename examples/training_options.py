"""The command-line options that train_gpt.py and meanflow.py share."""

import argparse
from collections.abc import Collection, Mapping
from typing import Any

NO_TUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def add_option(
    parser: argparse.ArgumentParser, name: str, meaning: str, default: Any, **settings: Any
) -> None:
    described = f"{meaning} (default here: {default})"
    parser.add_argument(f"--{name}", default=default, help=described, **settings)


def make_parser(
    description: str | None,
    attentions: Collection[str],
    sizes: Mapping[str, tuple[str, int, int]],
    on_gpu: bool,
) -> argparse.ArgumentParser:
    """`sizes` has each option's help, and its defaults on a CPU and on a GPU."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--no-tuning",
        action="store_true",
        help="compile sooner on a GPU, by not tuning XLA's products",
    )
    add_option(parser, "attention", "whose attention to use", "jaxflash", choices=attentions)
    for name, (meaning, cpu_size, gpu_size) in sizes.items():
        add_option(parser, name, meaning, gpu_size if on_gpu else cpu_size, type=positive_integer)
    dtype = "bfloat16" if on_gpu else "float32"
    add_option(parser, "dtype", "of the products", dtype, choices=["float32", "bfloat16"])
    return parser
