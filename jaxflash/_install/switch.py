"""`install` and `uninstall`."""

import inspect
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, Self

import jax

from jaxflash._adapters import flax_decoding, shared
from jaxflash._install import imports, patches, takeover
from jaxflash._install.sites import SITES

_THE_MODELS = "Dropout is the model's own. Leave it out."
_NOWHERE_TO_GO = (
    "The switched functions keep their results. Give it to `jaxflash.flax.attention_fn`, to a call "
    "of jaxflash's Equinox or Haiku layer, or to `jaxflash.dot_product_attention`."
)


class _Switch:
    """The redirections that are in force, with one set of options."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self._undo: dict[Any, Callable[[], None]] = {}
        self._watcher = imports.Watcher({site.module for site in SITES}, self._redirect)

    def turn_on(self) -> None:
        sys.meta_path.insert(0, self._watcher)
        for module in filter(None, map(sys.modules.get, self._watcher.names)):
            self._redirect(module)

    def turn_off(self) -> None:
        if self._watcher in sys.meta_path:  # other code may have restored the list
            sys.meta_path.remove(self._watcher)
        while self._undo:
            self._undo.popitem()[1]()

    def _redirect(self, module: ModuleType) -> None:
        for site in (x for x in SITES if x.module == module.__name__):
            name = f"{site.module}.{site.path}"
            self._patch(
                module, site.path, partial(takeover.dispatch, name, site.take, self.options)
            )
        if module.__name__.startswith("flax.") and takeover.Takeover(self.options).changes_results:
            self._patch(module, "combine_masks", flax_decoding.combine_keeping_both)

    def _patch(self, module: ModuleType, path: str, handler: Callable[..., Any]) -> None:
        try:
            function = inspect.unwrap(operator.attrgetter(path)(module))
        except AttributeError:
            function = None
        library = module.__name__.partition(".")[0]
        if not patches.can_redirect(function) or function.__module__.partition(".")[0] != library:
            takeover.logger.warning(
                "%s.%s stays as it is: something else has replaced it, or this version of %s "
                "is one that jaxflash does not know.",
                *(module.__name__, path, library),
            )
        elif function not in self._undo:
            self._undo[function] = patches.redirect(function, handler)


_current: _Switch | None = None


def _make_current(switch: _Switch | None) -> None:
    global _current
    if switch is _current:
        return
    if _current:
        _current.turn_off()
    _current = switch
    if switch:
        switch.turn_on()
    jax.clear_caches()


class Installed:
    """What `install` returns. Leaving a `with` block on it restores what was in force before."""

    def __init__(self, earlier: _Switch | None) -> None:
        self._earlier = earlier

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _make_current(self._earlier)


def install(**options: Any) -> Installed:
    """Makes the attention of JAX, Flax, Equinox, Haiku and Keras 3 call jaxflash.

    It switches `jax.nn.dot_product_attention` and each framework's multi-head layers, in every
    thread, whether they are imported and built before or after. They keep their arguments, dtypes
    and transformations. Dropout draws another pattern, and a query that sees no key gives 0.

    A call that the kernels cannot take goes to the original function. So does one that asks for
    cuDNN on a card newer than Hopper. The logger "jaxflash.install" says, at level INFO, which
    calls were taken, and why others were not.

    JAX's caches are cleared, so that jitted functions are traced again. Calling it a second time
    replaces the options. `uninstall` undoes it, and so does leaving a `with` block.

    Args:
      **options: options of `jaxflash.dot_product_attention` for every call, such as
        `reproducible=True`. They replace a call's own, but masks, windows, causality and biases
        apply together, and None changes nothing. With an option that changes the result, such as
        `logits_soft_cap`, no call goes to the original.

    Example:
      >>> import jax, jaxflash
      >>> x = jax.numpy.ones((1, 4, 2, 8))
      >>> with jaxflash.install():
      ...     "jaxflash" in jax.jit(jax.nn.dot_product_attention).lower(x, x, x).as_text()
      True
    """
    refused = dict.fromkeys(("dropout_rate", "dropout_rng", "dropout_broadcast"), _THE_MODELS)
    refused["return_max_logit"] = _NOWHERE_TO_GO
    shared.check_options("`install`", options, **refused)
    options = {name: x for name, x in options.items() if x is not None}
    # Now, since a bad value would later send every call to the original.
    if own := {name: x for name, x in options.items() if name in takeover.KERNEL_OPTIONS}:
        example = jax.ShapeDtypeStruct((1, 1, 1, 8), "float32")
        jax.eval_shape(partial(shared.attend, **own), example, example, example)
    earlier = _current
    if not earlier or earlier.options or options:
        _make_current(_Switch(options))
    return Installed(earlier)


def uninstall() -> None:
    """Undoes `install`, and clears JAX's caches. It does nothing if jaxflash is not installed."""
    _make_current(None)
