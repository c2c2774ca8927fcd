"""How Hopper's plans order and divide work. On a small card, they do so for small calls."""

import jax
import numpy as np
import pytest
from accuracy import assert_accurate, assert_same_bits, make_packed_step, make_step
from caches import paginate
from compiling import quick_jit
from kernel_choice import lowered_marks
from reference import random_problem

import jaxflash
from jaxflash._backends.cuda import device
from jaxflash._backends.cuda.plan import splits


def documents(*lengths):
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)


PACKED = np.stack([documents(70, 700, 3, 227), documents(333, 1, 666)])
SHUFFLED = np.random.default_rng(0).integers(-1, [[3], [200]], (2, 1100), np.int32)
LENGTHS = np.int32([130, 1000])

# What some kernel's name or Config must hold, and the call.
CASES = {
    "ranked_documents": (
        ["rank_keys", "kFetchesSums=True"],
        lambda: random_problem(2, 1000, 4, 128, key_heads=2, is_causal=True, segment_ids=PACKED),
    ),
    "ranked_lengths": (
        ["rank_keys"],
        lambda: random_problem(
            2, 1000, 2, 64, query_seq_lengths=LENGTHS, key_value_seq_lengths=LENGTHS
        ),
    ),
    "ranked_packed_tokens": (
        ["rank_keys"],
        lambda: random_problem(
            2, 1000, 2, 64, query_seq_lengths=LENGTHS, is_causal=True, spare_rows=(3, 5)
        ),
    ),
    "ranked_without_sums": (
        ["rank_keys", "query_gradient"],
        lambda: random_problem(2, 1000, 1, 192, segment_ids=PACKED, reproducible=True),
    ),
    "ranked_runs_of_queries": (
        ["rank_keys", "KeyGradient=SharedSum<kAddsVectors>"],
        lambda: random_problem(1, 3000, 1, 128, key_length=300, query_seq_lengths=np.int32([2900])),
    ),
    "backward_last_wave": (
        ["kItemRuns=3"],
        lambda: random_problem(2, 1100, 2, 128, key_length=1100, key_heads=1),
    ),
    "backward_last_wave_one_key_stage": (
        ["kItemRuns=3", "kKeyStages=1"],
        lambda: random_problem(2, 1550, 2, 72, key_length=1100, key_heads=1),
    ),
    "few_keys_last_wave": (
        ["Step=sm90::FewKeysStep", "kItemRuns=4"],
        lambda: random_problem(1, 2100, 5, 64, key_length=77),
    ),
    "few_keys_last_wave_of_groups": (
        ["Step=sm90::FewKeysStep", "kItemRuns=2"],
        lambda: random_problem(2, 1930, 6, 24, key_length=110, key_heads=3, value_size=40),
    ),
    "longest_items": (
        ["kItemRuns=2"],
        lambda: random_problem(1, 2100, 2, 128, is_causal=True),
    ),
    "longest_items_of_a_divided_group": (
        ["kItemRuns=2", "KeyGradient=SharedSum<kAddsVectors>"],
        lambda: random_problem(1, 2100, 2, 128, key_heads=1, is_causal=True),
    ),
    "longest_items_in_a_window": (
        ["kItemRuns=2"],
        lambda: random_problem(1, 4100, 1, 64, local_window_size=(100, 0)),
    ),
    "parts_apart": (
        ["kPartsAtOnce=4", "kPartLanes=1"],
        lambda: random_problem(1, 250, 5, 72, key_heads=1, value_size=48, reproducible=True),
    ),
    "many_parts_apart": (
        ["kPartLanes=16"],
        lambda: random_problem(1, 200, 38, 64, key_heads=2, key_length=120, reproducible=True),
    ),
    "many_parts_in_float32": (
        ["kPartLanes=16", "KeyGradient=float"],
        lambda: random_problem(
            1, 200, 70, 32, key_heads=1, key_length=120, dtype=np.float32, reproducible=True
        ),
    ),
    "items_end_before_the_next": (
        ["kRunsOn=False", "kQueryStages=2", "zero_counter"],
        lambda: random_problem(9, 300, 11, 128, is_causal=True),
    ),
    "items_wait_for_their_queries": (
        ["kRunsOn=False", "kQueryStages=1", "zero_counter"],
        lambda: random_problem(7, 300, 8, 256),
    ),
    "forward_last_wave": (
        ["merge_parts"],
        lambda: random_problem(1, 1100, 1, 128, key_length=2600),
    ),
    "spread_starts": (
        ["kSpreadsStarts=True", "kTakesTurns=True"],
        lambda: random_problem(1, 4100, 2, 32),
    ),
    "no_turns_by_query": (
        ["backward_finish", "kTakesTurns=False", "kSumsByChannel=False"],
        lambda: random_problem(1, 1700, 1, 72, query_seq_lengths=np.int32([900])),
    ),
    "no_turns_by_channel": (
        ["backward_finish", "kTakesTurns=False", "kSumsByChannel=True", "QueryGradient=float"],
        lambda: random_problem(1, 1600, 1, 40, dropout_rate=0.1, scale=np.array(0.1, "f")),
    ),
    "no_turns_with_unseen_queries": (
        ["backward_finish", "kTakesTurns=False", "kHoldsTerms=True"],
        lambda: random_problem(1, 1540, 1, 120, is_causal=True, query_offset=-300),
    ),
    "no_turns_in_float32": (
        ["backward_finish", "kTakesTurns=False", "kTileQ=32"],
        lambda: random_problem(1, 1540, 1, 96, dtype=np.float32),
    ),
    "longest_items_with_a_third_panel": (
        ["backward_finish", "kTakesTurns=False", "kHoldsTerms=True"],
        lambda: random_problem(1, 2100, 2, 192, value_size=128, is_causal=True),
    ),
    "longest_items_of_the_wide_step": (
        ["backward_finish", "kTakesTurns=False", "Step=sm90::WideStep"],
        lambda: random_problem(1, 2100, 1, 184, is_causal=True),
    ),
    "masks_ahead_in_three_groups": (
        ["kMasksAhead=True", "kTileQ=192"],
        lambda: random_problem(2, 1100, 2, 64, segment_ids=SHUFFLED),
    ),
    "masks_ahead_of_packed_heads": (
        ["kMasksAhead=True", "kPackedHeads=4"],
        lambda: random_problem(2, 1000, 4, 96, key_heads=1, is_causal=True, segment_ids=PACKED),
    ),
    "paired_brief_items": (
        ["kBlocks=2"],
        lambda: random_problem(
            130, 3, 8, 32, key_length=300, key_heads=4, key_value_seq_lengths=np.arange(130) * 2
        ),
    ),
    "third_panel": (
        ["kFindsDq=True", "kWalksUp=True"],
        lambda: random_problem(2, 700, 2, 192, value_size=128, is_causal=True),
    ),
    "third_panel_in_part": (
        ["kFindsDq=True", "QueryGradient=float", "kOrdersDq=True"],
        lambda: random_problem(
            2, 1000, 1, 136, query_seq_lengths=LENGTHS, scale=np.array(0.1, "f"), reproducible=True
        ),
    ),
    "third_panel_last_wave": (
        ["kFindsDq=True", "kItemRuns=3"],
        lambda: random_problem(1, 1600, 2, 160, key_length=1100),
    ),
    "wide_step_with_dq": (
        ["Step=sm90::WideStep", "kFindsDq=True"],
        lambda: random_problem(1, 2100, 2, 192, is_causal=True),
    ),
    "wide_step_with_ordered_dq": (
        ["Step=sm90::WideStep", "kOrdersDq=True"],
        lambda: random_problem(
            2, 1000, 1, 168, key_length=2100, query_seq_lengths=LENGTHS, reproducible=True
        ),
    ),
    "wide_step_with_packed_dq": (
        ["Step=sm90::WideStep", "kFindsDq=True"],
        lambda: random_problem(
            2, 1000, 1, 176, key_length=2100, query_seq_lengths=LENGTHS, spare_rows=(3, 5)
        ),
    ),
}


@pytest.fixture
def small_card(fresh_traces, monkeypatch, name):
    """Plans count on few multiprocessors and little L2. Launches still use all that there are."""
    card = device.card
    count = 24 if name.startswith(("longest", "many")) else 4  # these need few items for the card
    monkeypatch.setattr(device, "card", lambda: card()._replace(multiprocessors=count))
    monkeypatch.setattr(splits, "_PARTS_IN_L2", 0)


@pytest.mark.parametrize("name", CASES)
def test_each_case_takes_its_way(small_card, name):
    marks, make = CASES[name]
    problem = make()
    step = make_packed_step(problem) if problem.spare_rows else make_step(problem)
    assert lowered_marks(*step) >= set(marks)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_results(small_card, name):
    assert_accurate(CASES[name][1]())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["longest_items", "longest_items_of_a_divided_group"])
def test_divided_items_that_take_turns(small_card, monkeypatch, name):
    monkeypatch.setattr(splits, "_MOST_FINISHED_ELEMENTS", 0)
    assert_accurate(CASES[name][1]())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ranked_without_sums"])
def test_kernels_that_start_early_keep_their_order_in_a_cuda_graph(small_card, name):
    train, tokens = make_step(CASES[name][1]())
    pages = paginate(random_problem(2, 1, 8, 128, key_length=4000, key_heads=2), 16)

    def both(tokens, pages):
        return train(tokens), jaxflash.paged_attention(**pages)

    plain = jax.device_get(quick_jit(both)(tokens, pages))
    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    in_graph = jax.jit(both, compiler_options=options)
    for _ in range(5):
        assert_same_bits(jax.device_get(in_graph(tokens, pages)), plain)
