"""A change that the plain model ignores leaves the mHC model as it is. Only an unusual one may be refused."""

import pytest

from tests.oracles import twins
from tests.oracles.twin_changes import CHANGES

NAMES = list(CHANGES)
# Seeds that each caught a fault. An edit to the draws gives them other, equally valid meanings.
FAULTS = {
    "step_method": 81,
    "expert_without_tokens": 505,
    "scripted_container": 611,
    "scripted_branch": 1023,
    "threaded_branch": 771,
    "numpy_branch": 65,
    "pointer_write": 243,
    "shared_block_from_another_method": 9645,
    "respelled_forward": 83,
    "wrapped_after_a_call": 474,
    "in_place_relu_called_twice": 1012,
    "branch_switched_off_after_a_call": 338,
    "bias_shaped_like_the_trunk": 971,
    "break_inside_an_activation": 166,
    "overlapping_disabled_blocks": 345,
    "copy_while_disabled": 762,
    "backward_after_disabled": 253,
    "deleted_layer": 615,
    "selective_checkpoint": 1073,
    "parameter_as_input": 97,
    "function_between_blocks": 85,
    "jagged_batch": 329,
    "replaced_forward_called_directly": 319,
    "threaded_branch_twice_in_a_call": 259,
    "checkpoint_inside_a_selective_one": 311,
    "break_after_an_in_place_relu": 690,
    "threaded_experts": 800,
    "compiled_jagged_batch": 919,
    "hidden_half_of_a_parallel_block": 950,
    "scripted_layers_in_a_step_method": 1613,
    "edit_of_a_product_that_a_selective_checkpoint_has_cached": 8094,
    "disabled_inside_a_function_that_recomputes": 8391,
    "looped_block_in_a_thread_after_an_edit": 8508,
    "jagged_batch_across_a_break": 8707,
    "replaced_forward_around_wrapped_branches": 11470,
    "plain_checkpoint_inside_a_selective_one": 11516,
    "reentrant_checkpoint_around_a_function": 11223,
    "streams_lost_after_a_block_in_a_thread": 13649,
    "zeros_from_another_method_of_the_branch": 9677,
    "siamese_encoder_whose_first_block_has_a_thread": 9806,
    "live_trunk_op_before_a_norm": 67,
    "hidden_branch_in_an_inner_sum": 3204,
    "hidden_branches_beside_latents": 3488,
    "replaced_forward_under_another_backend": 4390,
    "break_after_a_silent_half_of_a_parallel_block": 1280,
    "compiled_parallel_block_with_threaded_branches": 1538,
    "compiled_pointer_write_without_gradients": 3582,
    "threaded_branch_of_a_copy": 11568,
    "replaced_forward_whose_first_branch_is_scripted": 14612,
    "break_between_a_post_norm_branch_and_its_add": 18803,
    "replaced_forward_whose_branches_run_in_threads": 19882,
    "concatenation_in_a_graph_that_runs_op_by_op": 12078,
    "shallow_copy_of_a_model_with_adapters": 16691,
    "another_method_whose_first_block_is_dropped": 9763,
    "kept_product_in_a_plain_checkpoint_inside_a_selective_one": 20897,
}
SEEDS = {f"{name}-{seed}": seed for seed, name in enumerate(NAMES)} | FAULTS


@pytest.mark.parametrize("name", SEEDS)
def test_twins(name):
    result = twins.check(SEEDS[name])
    if result.verdict in ("wrong", "crashed") or result.is_needless:
        raise AssertionError(f"python -m tests.oracles.twins {SEEDS[name]} 1: {result}") from result.error
