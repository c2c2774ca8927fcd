"""What a plan is made from: the call, and the card that runs it."""

from dataclasses import dataclass

from jaxflash._backends.cuda.device import Card
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.plan.scoring import Features
from jaxflash._backends.partition import Partition
from jaxflash._spec.call import Call
from jaxflash._spec.layout import Sizes
from jaxflash._spec.spec import Spec
from jaxflash._values import ceil_div

_SETTLED_KEYS = 4096  # whose sum falls short by about as much as rounding the weights moves it


def channel_multiple(call: Call) -> int:
    """A product takes 16 channels at a time, and must not reach into a float32's next term."""
    query, key, _ = call.types
    return 8 if query.dtype.itemsize == key.dtype.itemsize == 2 else 16


@dataclass(frozen=True)
class Request:
    call: Call  # only the shapes and dtypes of its arrays matter
    sizes: Sizes  # with padded channels. With pages, the key length is what the table spans.
    features: Features
    partition: Partition
    card: Card

    @classmethod
    def of(cls, call: Call, devices: int, card: Card) -> "Request":
        sizes, multiple = call.sizes, channel_multiple(call)
        sizes = sizes._replace(
            head_dim=multiple * ceil_div(sizes.head_dim, multiple),
            value_dim=multiple * ceil_div(sizes.value_dim, multiple),
        )
        if page_size := call.spec.page_size:
            sizes = sizes._replace(key_length=call.operands.sides.page_table.shape[-1] * page_size)
        return cls(call, sizes, Features.of(call), Partition.of(call, devices), card)

    @property
    def spec(self) -> Spec:
        return self.call.spec

    @property
    def widest(self) -> int:
        return max(self.sizes.head_dim, self.sizes.value_dim)

    @property
    def group(self) -> int:
        """Query heads that share keys on one device. Those of a single key head may be sharded."""
        return self.sizes.heads // max(self.sizes.kv_heads, self.partition.head_groups)

    @property
    def is_even(self) -> bool:
        """Whether every query is sure to see every key, so that all items take as long."""
        return not (self.spec.is_banded or self.spec.is_ragged or self.features.has_pattern)

    @property
    def is_batch_invariant(self) -> bool:
        """Then nothing that changes a result's bits may follow from the other sequences."""
        return self.spec.reproducible and self.spec.page_size > 0

    @property
    def writes_stats(self) -> bool:
        """Whether a forward does. The largest logits are among them."""
        return self.call.reads_stats or self.spec.returns_max_logit

    @property
    def settled_keys(self) -> int:
        """After how many a forward settles its sums, or 0 for never; see fine_output.cuh."""
        is_long = self.sizes.key_length > _SETTLED_KEYS
        return _SETTLED_KEYS if is_long and self.spec.keeps_remainder else 0

    @property
    def starts_early(self) -> bool:
        """A kernel that started early would wait on the very multiprocessors that are spared."""
        spares_some = self.card.runs_hopper_kernels and self.spec.spare_multiprocessors > 0
        return self.card.starts_early and not spares_some

    def spare_for(self, tiling: Tiling) -> int:
        """Blocks that are not persistent make room for other streams as they end."""
        return self.spec.spare_multiprocessors if tiling.template.is_persistent else 0

    def multiprocessors(self, tiling: Tiling) -> int:
        """How many a plan counts on."""
        return self.card.multiprocessors - self.spare_for(tiling)

    def slots(self, length: int, tile: int) -> int:
        """See slots.cuh."""
        return ceil_div(length, tile) + self.spec.sequences - 1

    def row_bytes(self, *channels: int) -> int:
        """Of these operands in shared memory, where each term is padded to panels of 64."""
        return sum(128 * self.features.terms * ceil_div(count, 64) for count in channels)
