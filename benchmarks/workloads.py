"""What is timed, and how its work is counted.

A new option is a field here, a term in `visible_pairs` if it hides scores, and an argument or a
refusal in each runner.
"""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

# The backward has five products to the forward's two.
FORWARDS_PER_STEP = {"forward": 1.0, "training": 3.5}
MODES = tuple(FORWARDS_PER_STEP)
FP8 = "float8_e4m3fn"
MOST_DECODED_TOKENS = 4  # checking so short a draft is still bound by reading the cache
SHORT_ROW = 128  # keys
WIDEST_FUSED_HEAD = 256  # that the peers' kernels take

# The functions' sizes, here and in `Workload`, are those of examples/score_functions.py.
T5_BUCKETS = 32
T5_MAX_DISTANCE = 128
DILATION = 2


@dataclass(frozen=True)
class Workload:
    """Key length, key heads and value size follow the query's where they are left at 0.

    Where there are fewer queries than keys, they are the last tokens of each example.
    """

    name: str
    batch: int
    query_length: int
    heads: int
    head_size: int
    is_causal: bool = False
    key_length: int = 0
    key_heads: int = 0
    value_size: int = 0
    window: int = 0  # keys that a causal query sees before its own; 0 for all
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    has_bias: bool = False  # learned, and shared by the batch
    is_padded: bool = False
    documents: Literal["segment_ids", "offsets", "mask"] | None = None  # how jaxflash is told
    block_share: float = 0.0  # of the blocks that a sparse layout keeps; 0 for no layout
    block_size: int = 128
    dtype: str = "bfloat16"
    platform: str = "gpu"
    page_size: int = 0  # tokens in each page of keys and values; 0 for no pages
    cache_dtype: str = ""  # of keys and values; empty for `dtype`
    is_latent: bool = False  # the values are the first channels of the keys' pages
    has_alibi: bool = False
    # A function that is named after an option stands in for it, and needs it set.
    score_function: Literal["t5_bias", "alibi", "soft_cap"] | None = None
    mask_function: Literal["causal", "prefix_lm", "neighbourhood", "dilated_window"] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "key_length", self.key_length or self.query_length)
        object.__setattr__(self, "key_heads", self.key_heads or self.heads)
        object.__setattr__(self, "value_size", self.value_size or self.head_size)
        if self.is_causal and self.key_length < self.query_length:
            raise ValueError(f"{self.name}: a causal mask needs a key for each query")
        if self.page_size and self.key_length % self.page_size:
            raise ValueError(f"{self.name}: the keys do not fill pages of {self.page_size}")
        if self.is_latent and not self.page_size:
            raise ValueError(f"{self.name}: latent attention needs a page size")
        has_training_options = self.has_bias or self.dropout_rate or self.documents
        if self.is_inference and (has_training_options or self.block_share):
            raise ValueError(f"{self.name}: inference has no bias, dropout, documents or layout")
        if self.has_functions or self.has_alibi:
            self._check_functions()

    def _check_functions(self) -> None:
        """Refuses what the runners, the reference or the count of work would leave out."""
        hides_more = self.window or self.is_padded or self.documents or self.block_share
        is_plain = not (hides_more or self.has_bias or self.dropout_rate or self.is_inference)
        if not is_plain or self.key_length != self.query_length:
            raise ValueError(f"{self.name}: functions and ALiBi need plain self-attention")
        options = self.has_alibi, bool(self.soft_cap)
        expected = self.score_function == "alibi", self.score_function == "soft_cap"
        if self.has_functions and options != expected:
            raise ValueError(f"{self.name}: the score function must match ALiBi and the cap")
        if self.mask_function and self.is_causal != (self.mask_function == "causal"):
            raise ValueError(f"{self.name}: the mask function must match `is_causal`")
        if self.mask_function == "neighbourhood" and self.side**2 != self.query_length:
            raise ValueError(f"{self.name}: the tokens do not fill a square")

    @property
    def has_functions(self) -> bool:
        return bool(self.score_function or self.mask_function)

    @property
    def changes_scores(self) -> bool:
        """By a bias, a cap or dropout. Runners check functions and ALiBi apart."""
        return bool(self.has_bias or self.soft_cap or self.dropout_rate)

    @property
    def side(self) -> int:
        """Of the grid of pixels."""
        return math.isqrt(self.query_length)

    @property
    def near_size(self) -> int:
        """The side of the square that a pixel sees."""
        return min(self.side, 7)

    @property
    def reach(self) -> int:
        """Of the dilated window, on either side."""
        return 4 * self.side

    @property
    def key_dtype(self) -> str:
        return self.cache_dtype or self.dtype

    @property
    def output_dtype(self) -> str:
        return "bfloat16" if self.dtype == FP8 else self.dtype

    @property
    def is_decoding(self) -> bool:
        return self.query_length <= MOST_DECODED_TOKENS

    @property
    def is_causal_from_the_end(self) -> bool:
        """Most peers would line the first query up with the first key instead."""
        return self.is_causal and self.query_length < self.key_length

    @property
    def is_inference(self) -> bool:
        reads_a_cache = self.page_size > 0 or self.is_decoding or self.is_causal_from_the_end
        return reads_a_cache or self.key_dtype == FP8

    @property
    def modes(self) -> tuple[str, ...]:
        return ("forward",) if self.is_inference else MODES

    def lengths(self) -> np.ndarray:
        """Each example's keys. Padded ones fill at least a quarter."""
        shortest = self.key_length // 4 if self.is_padded else self.key_length
        lengths = np.random.default_rng(0).integers(shortest, self.key_length + 1, self.batch)
        return lengths.astype(np.int32)

    def query_lengths(self) -> np.ndarray:
        """Queries are padded only in self-attention."""
        if self.query_length == self.key_length:
            return self.lengths()
        return np.full(self.batch, self.query_length, np.int32)

    def prefix_lengths(self) -> np.ndarray:
        """From an eighth to a half of each example."""
        least, most = self.key_length // 8, self.key_length // 2
        return np.random.default_rng(0).integers(least, most + 1, self.batch).astype(np.int32)

    def slopes(self) -> np.ndarray:
        return 2 ** -np.linspace(8 / self.heads, 8, self.heads, dtype=np.float32)

    def page_table(self) -> np.ndarray:
        """Shuffled, as in a cache that has long been in use."""
        pages = self.batch * self.key_length // self.page_size
        return np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(self.batch, -1)

    def segment_ids(self) -> np.ndarray:
        """Each token's document. Their lengths are log-normal, with a median of 665."""
        lengths = np.random.default_rng(0).lognormal(6.5, 1.0, (self.batch, 256)).astype(int) + 1
        rows = [np.repeat(np.arange(len(row)), row)[: self.query_length] for row in lengths]
        return np.array(rows, np.int32)

    def document_lengths(self) -> np.ndarray:
        return np.concatenate([np.bincount(row) for row in self.segment_ids()])

    def block_layout(self) -> np.ndarray:
        """Random, and shared by all examples and heads."""
        rows, columns = self.query_length // self.block_size, self.key_length // self.block_size
        ranks = np.random.default_rng(0).permutation(rows * columns).reshape(rows, columns)
        return ranks < round(self.block_share * ranks.size)

    def scores(self) -> int:
        """Of all heads, masked ones included."""
        return self.batch * self.heads * self.query_length * self.key_length

    def visible_pairs(self) -> int:
        """Query-key pairs of one head. Masked ones are not work, however a kernel treats them."""
        positions = np.arange(self.query_length)
        if self.mask_function == "prefix_lm":
            return int(np.maximum(positions + 1, self.prefix_lengths()[:, None]).sum())
        if self.mask_function == "neighbourhood":
            return self.batch * self.query_length * self.near_size**2
        if self.mask_function == "dilated_window":
            on_one_side = int((positions.clip(max=self.reach) // DILATION).sum())
            return self.batch * (self.query_length + 2 * on_one_side)
        if self.block_share:
            return self.batch * int(self.block_layout().sum()) * self.block_size**2
        if self.documents:
            queries = keys = self.document_lengths().tolist()
        else:
            queries, keys = self.query_lengths().tolist(), self.lengths().tolist()
        sizes = zip(queries, keys, strict=True)
        if not self.is_causal:
            return sum(rows * columns for rows, columns in sizes)
        seen = (np.arange(columns - rows, columns) + 1 for rows, columns in sizes)
        return sum(int(counts.clip(0, self._most_keys_seen()).sum()) for counts in seen)

    def _most_keys_seen(self) -> int:
        return self.window + 1 if self.window else self.key_length

    def cache_bytes(self) -> int:
        """The keys and values that a decoding step has to read, each counted once."""
        tokens = int(self.lengths().clip(max=self._most_keys_seen()).sum())
        channels = self.head_size + (0 if self.is_latent else self.value_size)
        return tokens * self.key_heads * channels * jnp.dtype(self.key_dtype).itemsize

    def flops(self, mode: str) -> float:
        forward = 2 * self.visible_pairs() * self.heads * (self.head_size + self.value_size)
        return forward * FORWARDS_PER_STEP[mode]

    def make_inputs(self) -> tuple[tuple[jax.Array, ...], jax.Array]:
        """The operands and the output's cotangent. Random, since zeros let a GPU clock higher."""
        shapes = [
            (self.batch, self.query_length, self.heads, self.head_size),
            (self.batch, self.key_length, self.key_heads, self.head_size),
            (self.batch, self.key_length, self.key_heads, self.value_size),
            (self.batch, self.query_length, self.heads, self.value_size),
        ]
        if self.has_bias:
            shapes.insert(3, (1, self.heads, self.query_length, self.key_length))
        query, key, value, *learned, d_output = (
            jax.random.normal(jax.random.key(seed), shape, "float32").astype(self.dtype)
            for seed, shape in enumerate(shapes)
        )
        if self.score_function == "t5_bias":
            table_shape = self.heads, T5_BUCKETS
            learned.append(jax.random.normal(jax.random.key(len(shapes)), table_shape, "float32"))
        if self.is_padded:  # a loss ignores padding, where each runner gives what it likes
            d_output = self.without_padding(d_output)
        cache = map(self._as_stored, [key] if self.is_latent else [key, value])
        return (query, *cache, *learned), d_output.astype(self.output_dtype)

    def without_padding(self, tokens: jax.Array) -> jax.Array:
        """Zeroes what lies past each example's last key, or last query."""
        lengths = self.lengths() if tokens.shape[1] == self.key_length else self.query_lengths()
        is_token = jnp.arange(tokens.shape[1]) < jnp.asarray(lengths)[:, None]
        return jnp.where(is_token[:, :, None, None], tokens, 0)

    def _as_stored(self, tokens: jax.Array) -> jax.Array:
        tokens = tokens.astype(self.key_dtype)
        if not self.page_size:
            return tokens
        pages = tokens.reshape(-1, self.page_size, *tokens.shape[2:])
        return pages[np.argsort(self.page_table(), axis=None)]
