"""What `import jaxflash` gives, and what it leaves alone."""

import json
import tomllib
from pathlib import Path

import pytest
from fresh_process import run_python

import jaxflash

# Python tells an audit hook of every file that it opens and every library that ctypes loads.
WATCHED_IMPORT = """
import json, os
import jax

sys.dont_write_bytecode = True
effects = []

def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    if writes or event in ("os.mkdir", "ctypes.dlopen", "subprocess.Popen"):
        effects.append(f"{event} {arguments[0]}")

sys.addaudithook(watch)
import jaxflash
at_first = dict(names=dir(jaxflash), modules=list(sys.modules))
from jaxflash import *
print(json.dumps(dict(at_first, effects=effects)))
"""


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    folders = dict(XDG_CACHE_HOME=home, JAXFLASH_CACHE_DIR=home / "kernels")
    # With no such platform, anything that asks JAX for a device fails.
    printed = run_python(WATCHED_IMPORT, JAX_PLATFORMS="nothing", **folders)
    return json.loads(printed) | {"files": list(home.iterdir())}


def test_importing_starts_no_device_loads_no_library_and_writes_no_file(imported):
    assert imported["effects"] == []
    assert imported["files"] == []


def test_public_names_are_listed_before_they_are_loaded(imported):
    assert {*jaxflash.__all__} <= {*imported["names"]}
    assert not {"jaxflash._masks", "jaxflash._primitives"} & {*imported["modules"]}


def test_what_exported_programs_need_is_registered_at_once(imported):
    assert {"jaxflash._cpu", "jaxflash._cuda.calls", "jaxflash._quantized"} <= {
        *imported["modules"]
    }


def test_the_package_is_typed_and_has_the_projects_version():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    assert jaxflash.__version__ == project["project"]["version"]
    assert (Path(jaxflash.__file__).parent / "py.typed").is_file()
