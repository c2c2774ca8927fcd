"""The few lines of C++ that name one kernel, and the headers that they include."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeAlias

from jaxflash._backends.cuda.jit import structs, wgmma

# Each dtype's name in elements.cuh.
_TYPE_NAMES = dict(bfloat16="Bfloat16", float16="Float16", float32="float", float8_e4m3fn="Float8")


Members: TypeAlias = dict[str, bool | int | str]  # of a Config; a string names a type


def type_name(dtype: Any) -> str:
    return _TYPE_NAMES[str(dtype)]


def members(*configs: Any) -> Members:
    """Joins dataclasses, which may nest, into one C++ Config. What is None is left out."""
    found: Members = {}
    for config in filter(None, configs):
        for name, value in ((x.name, getattr(config, x.name)) for x in fields(config)):
            own = members(value) if is_dataclass(value) else {} if value is None else {name: value}
            assert not found.keys() & own, f"two parts of a Config have {found.keys() & own}"
            found |= own
    return found


@dataclass(frozen=True)
class Instance:
    """One instance of a kernel template: `function<Config>(params)` from `header`."""

    header: str
    function: str
    params_type: str
    config: Members
    definitions: str = ""  # of types that `config` names
    waits_itself: bool = False  # see follow_last_kernel in ptx.cuh
    ends_call: bool = False  # likewise
    is_in_branch: bool = False  # see branch.cuh
    follows_choice: bool = False  # likewise
    has_one_run: bool = False  # of examples; see Sharing in side.h

    @property
    def name(self) -> str:
        return "jaxflash_" + self.function.replace("::", "_")

    @property
    def headers(self) -> tuple[str, ...]:
        return self.header, *(["core/branch.cuh"] if self.is_in_branch else [])

    @property
    def threads(self) -> int:
        return int(self.config["kThreads"])

    @property
    def shared_bytes(self) -> int:
        return int(self.config.get("kSharedBytes", 0))


def _member(name: str, value: bool | int | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {value};"
    return f"static constexpr {type(value).__name__} {name} = {str(value).lower()};"


def entry_point(kernel: Instance, param_offsets: Mapping[str, int]) -> str:
    blocks = kernel.config.get("kBlocks", 1)  # that should fit a multiprocessor's registers
    params_type, start = kernel.params_type, []
    if kernel.is_in_branch:
        params_type = f"InBranch<{params_type}>"
        start.append(f"  if (!is_taken<{int(kernel.follows_choice)}>(params.branch)) return;")
    if not (kernel.waits_itself or kernel.follows_choice):
        start.append("  follow_last_kernel();")
    lines = [
        *(["#define JF_ENDS_CALL"] if kernel.ends_call else []),
        *(["#define JF_HAS_ONE_RUN"] if kernel.has_one_run else []),
        *(f'#include "{name}"' for name in kernel.headers),
        "using namespace jaxflash;",
        kernel.definitions + "struct Config {",
        *(f"  {_member(name, value)}" for name, value in kernel.config.items()),
        "};",
        *(
            f"static_assert({x});"
            for name in _included(*kernel.headers)
            for x in structs.claims(name)
        ),
        *(
            f"static_assert(JF_OFFSET({params_type}, {field}) == {offset});"
            for field, offset in param_offsets.items()
        ),
        f'extern "C" __global__ void __launch_bounds__({kernel.threads}, {blocks})',
        f"{kernel.name}(const __grid_constant__ {params_type} params) {{",
        *start,
        f"  {kernel.function}<Config>(params);",
        "}",
    ]
    return "\n".join(lines) + "\n"


@functools.cache
def _files() -> dict[str, str]:
    package = Path(__file__).parents[3]
    candidates = package.parent / "csrc" / "kernels", package / "kernels"  # a checkout's, or ours
    root = next(folder for folder in candidates if (folder / "core/params.h").is_file())
    files = sorted(path for path in root.rglob("*") if path.suffix in (".h", ".cuh"))
    return {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in files}


@functools.cache
def _included(*headers: str) -> list[str]:
    found, unread = {*headers}, [*headers]
    while unread:
        names = re.findall(r'^#include "(.+)"', _files().get(unread.pop(), ""), re.MULTILINE)
        unread += {*names} - found
        found.update(names)
    return sorted(found)


def headers(kernel: Instance) -> dict[str, str]:
    """Only those that it includes, so that a change to another keeps its cubin in the cache."""

    def text(name: str) -> str:
        if name != wgmma.HEADER:
            return _files()[name]
        types = (str(kernel.config[x]) for x in ("Element", "ValueElement") if x in kernel.config)
        elements = ("Bfloat16" if x.startswith("Float32") else x for x in types)
        return wgmma.instructions_header(*elements)

    return {name: text(name) for name in _included(*kernel.headers)}
