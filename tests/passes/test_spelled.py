"""A model that spells out mHC keeps its function and its state dict, and runs on the fused kernels."""

import contextlib
import re
import warnings

import pytest
import torch

import mhc_compile
from mhc_compile import kernels
from mhc_compile.passes import nodes
from tests.models import Block, compiled, inputs, untouched
from tests.oracles.by_hand import assert_same, outcome
from tests.passes.spelled_models import (
    MATRICES,
    READS,
    WRITES,
    Arranged,
    ByHand,
    Doubling,
    Recomputed,
    from_transformers,
    in_logs,
    with_floors,
)

TOKENS = torch.randint(3, 32, (2, 5), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def calls(monkeypatch):
    """The rule of each forward kernel, and whether it wrote."""
    made, cpp = [], kernels.load("cpp")
    forward = cpp.forward
    monkeypatch.setattr(cpp, "forward", lambda *args: made.append((args[6], args[1] is not None)) or forward(*args))
    return made


def assert_unchanged(model, run, call=None, tolerance=1e-4):
    call = call or (lambda module: module(inputs()))
    with untouched(model):
        assert_same(outcome(model, lambda: call(run)), outcome(model, lambda: call(model)), tolerance)


@pytest.mark.parametrize(
    "choices",
    [
        *({"read": read} for read in READS),
        *({"write": write} for write in WRITES if write != "matmul"),
        *(
            {"matrix": MATRICES[name], "write": write}
            for name in ("exp", "columns_first")
            for write in ("matmul", "einsum")
        ),
        *(
            {"projection": projection}
            for projection in ("separate", "divided", "biased", "by_norm", "normalize", "unnormed")
        ),
        {"pre": torch.tanh, "post": torch.nn.functional.softplus},
        {"pre": lambda z: 2 * z.sigmoid().flip(-1), "post": lambda z: z.detach().sigmoid()},
        *({"matrix": matrix} for matrix in (in_logs, with_floors, lambda logits: logits.clamp(-1, 1).softmax(-1))),
    ],
)
def test_spellings(choices, calls):
    model = ByHand(depth=2, **choices)
    with warnings.catch_warnings():
        warnings.simplefilter("error", mhc_compile.MHCWarning)
        assert_unchanged(model, compiled(model))
    assert [wrote for _, wrote in calls] == [False, True, True]
    assert_all_fused(model, 2)


def assert_all_fused(model, sites):
    report = mhc_compile.explain(model, (inputs(),))
    assert list(map(len, report.chains)) == [sites] and not report.mixers
    assert not {"sigmoid", "softmax", "exp", "rsqrt", "matmul"} & set(
        map(nodes.name, report.graphs[0].after.graph.nodes)
    )


@pytest.mark.parametrize("axes", ["sbtc", "bstc", "btcs"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_streams_on_any_axis(axes, dynamic):
    run = torch.compile(model := Arranged(axes), backend="mhc", dynamic=dynamic)
    for x in (inputs(2, 7), inputs(4, 6))[: 1 + dynamic]:
        assert_unchanged(model, run, lambda module: module(x))  # noqa: B023
    assert_all_fused(model, 3)


def test_single_pass(calls):
    model = Arranged("btsc", single_pass=True)
    assert_unchanged(model, compiled(model))
    assert [(rule.single_pass, wrote) for rule, wrote in calls] == [(False, False), *[(True, True)] * 3]
    assert_all_fused(model, 3)


def test_gates_that_no_token_changes(calls):
    model = Arranged("btsc", static=True)
    assert_unchanged(model, compiled(model))
    assert [(rule.rows, wrote) for rule, wrote in calls] == [(0, True)] * 3


def test_gates_that_other_code_uses_are_handed_on(calls):
    kept = []
    model = ByHand(depth=2, matrix=lambda logits: kept.append(logits.tanh()) or kept[-1] / 3)

    def call(module):
        return module(inputs()) + kept.pop().square().mean() + kept.pop()[..., 0, :1]

    assert_unchanged(model, compiled(model), call)
    assert [rule.next_gates for rule, _ in calls] == [3 + 9 + 9, 3 + 9 + 9, 0]


def test_an_autograd_function_keeps_its_own_backward(calls):
    model = ByHand(depth=2, matrix=Doubling.apply)
    with warnings.catch_warnings():
        warnings.simplefilter("error", mhc_compile.MHCWarning)
        assert_unchanged(model, compiled(model))
    assert [(rule.rows, wrote) for rule, wrote in calls] == [(15, False), (15, True), (0, True)]


def test_a_function_that_is_allowed_in_the_graph_keeps_its_own_backward():
    class Allowed(Doubling):
        pass

    model = ByHand(depth=2, matrix=torch.compiler.allow_in_graph(Allowed).apply)
    assert_unchanged(model, compiled(model))


@pytest.mark.inductor
def test_a_function_whose_backward_calls_autograd_breaks_no_graph(calls, monkeypatch):
    model = ByHand(depth=2, matrix=lambda logits: Recomputed.apply(logits, 2))
    run = compiled(model)
    assert_unchanged(model, run)
    assert [(rule.rows, wrote) for rule, wrote in calls] == [(15, False), (15, True), (0, True)]
    assert calls[0][0].next_gates == 3 + 9
    for name, value in (("floor", 2.0), ("limit", 0.01)):
        monkeypatch.setattr(Recomputed, name, value)
        assert_unchanged(model, run)
    assert calls[3][0] != calls[0][0] != calls[6][0]
    report = mhc_compile.explain(model, (inputs(),))
    assert len(report.graphs) == 1 and not report.breaks


@pytest.mark.parametrize("path", ["reference", "triton"])
def test_on_the_other_paths(path):
    model = ByHand(depth=2, matrix=with_floors, projection="by_norm")
    assert_unchanged(model, compiled(model, kernels=path), lambda module: module(inputs(1, 2)))


def test_a_token_of_zeros_under_a_norm_has_finite_gradients():
    model, x = ByHand(projection="by_norm").layers[0], torch.randn(2, 7, 3, 8)
    x[0, 0] = 0
    assert_unchanged(model, compiled(model), lambda module: module(x))


def edit(x):
    x[:, 0] += 1
    return x


@pytest.mark.parametrize(
    ("choices", "reason"),
    [
        ({"matrix": lambda logits: logits.sort(-1).values.softmax(-1)}, "sort"),
        ({"pre": torch.erfc, "post": torch.lgamma, "write": "identity"}, "lgamma|erfc"),
        ({"pre": lambda z: z.transpose(0, 1).reshape(z.shape).sigmoid()}, "mixes or reorders tokens"),
        ({"post": lambda z: z.softmax(1)}, "mixes or reorders tokens"),
        ({"post": lambda z: z.flip(0).sigmoid()}, "mixes or reorders tokens"),
        ({"projection": "layer_norm"}, "layer_norm on the streams"),
    ],
)
def test_what_the_generator_lacks_is_named_and_left_to_inductor(choices, reason):
    model = ByHand(depth=2, **choices)
    with pytest.warns(mhc_compile.MHCWarning, match=f"already widens its residual.*({reason})"):
        assert_unchanged(model, compiled(model))
    report = mhc_compile.explain(model, (inputs(),))
    assert len(report.sites) == 2 == sum(bool(re.search(reason, add.reason)) for add in report.skipped)


def test_a_write_that_stays_unfused_has_its_reason(calls, monkeypatch):
    monkeypatch.setitem(
        WRITES, "dropped", lambda x, y, post, res: res @ x + torch.dropout(post[..., None] * y[..., None, :], 1.0, True)
    )
    model = ByHand(depth=2, write="dropped")
    with pytest.warns(mhc_compile.MHCWarning, match="stays unfused.*passes through dropout"):
        assert_unchanged(model, compiled(model))
    assert not any(wrote for _, wrote in calls)


@pytest.mark.parametrize(
    "choices",
    [
        {"breaks": True},
        {"breaks": True, "write": "identity"},
        {"between": lambda x: x * 0.9},
        {"between": lambda x: x.transpose(0, 1)},
        {"between": lambda x: edit(x.clone())},
        {"between": lambda x: x[:, :5]},
    ],
)
def test_what_surrounds_the_connections_still_runs(choices, calls):
    model = ByHand(**choices)
    assert_unchanged(model, compiled(model))
    assert calls


def test_a_profiler_range_breaks_no_graph():
    def marked(logits):
        with torch.cuda.nvtx.range("sinkhorn") if torch.compiler.is_compiling() else contextlib.nullcontext():
            return in_logs(logits)

    assert not mhc_compile.explain(ByHand(depth=1, matrix=marked), (inputs(),)).breaks


def test_explain_follows_a_chain_across_breaks():
    report = mhc_compile.explain(ByHand(breaks=True), (inputs(),))
    assert report.breaks and len(report.chains) <= 1 and not report.mixers
    layers = ByHand().layers
    assert len(mhc_compile.explain(layers[0], (torch.randn(2, 7, 3, 8),)).sites) == 1


def test_streams_that_are_edited_in_place():
    model = ByHand(between=edit)
    assert_unchanged(model, compiled(model))


def test_block_by_block(calls):
    model = ByHand()
    expected = outcome(model, lambda: model(inputs()))
    for layer in model.layers:
        layer.compile(backend="mhc")
    assert_same(outcome(model, lambda: model(inputs())), expected)
    assert len(calls) == 6


@pytest.mark.inductor
@pytest.mark.parametrize("checkpoints", [False, True])
def test_dynamic_shapes_under_inductor(checkpoints, calls):
    model = ByHand(depth=2, checkpoints=checkpoints)
    run = torch.compile(model, backend="mhc", dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(specialize_float=checkpoints):  # Dynamo loses a dynamic one that a checkpoint uses
        for x in (inputs(2, 7), inputs(4, 6)):
            assert_unchanged(model, run, lambda module: module(x))  # noqa: B023
    assert calls


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 1), (3, 3)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_token_axes_that_could_be_taken_for_others(shape, dynamic, calls):
    model = ByHand(depth=2)
    assert_unchanged(model, torch.compile(model, backend="mhc", dynamic=dynamic), lambda module: module(inputs(*shape)))
    assert len(calls) == 3


def test_a_changed_constant_is_noticed():
    model = ByHand(depth=1, pre=lambda z: z.sigmoid() + model.eps)
    run = compiled(model)
    for model.eps in (0.1, 0.2, 0.3):
        assert_unchanged(model, run)


def test_inference_mode(calls):
    model = ByHand()
    with torch.inference_mode():
        assert_same(compiled(model)(inputs()), model(inputs()))
    assert len(calls) == 4


def test_another_librarys_op_is_not_taken_by_its_name():
    @torch.library.custom_op("lookalike::sigmoid", mutates_args=())
    def sigmoid(x: torch.Tensor) -> torch.Tensor:
        return x.tanh()

    sigmoid.register_fake(torch.empty_like)
    for function in (torch.ops.lookalike.sigmoid, torch.ops.lookalike.sigmoid.default):
        model = ByHand(pre=function)
        with torch.no_grad(), pytest.warns(mhc_compile.MHCWarning, match="its gates use .*sigmoid"):
            assert_same(compiled(model)(inputs()), model(inputs()))


def test_plain_residuals_beside_it_get_no_mixers():
    model = torch.nn.Sequential(ByHand(breaks=True), Block(8))
    assert_unchanged(model, compiled(model))


def test_recompute_saves_memory():
    def saved(**options):
        model, kept = ByHand(depth=8), {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(x.data_ptr(), x), lambda x: x):
            compiled(model, **options)(inputs())
        return sum(x.nbytes for x in kept.values() if x.shape[-2:] == (3, 8))

    assert saved(recompute=4) * 4 == saved(recompute=False)


@pytest.mark.parametrize("name", ["deepseek_v4", "glm5_next", "hy_v4"])
def test_transformers(name, calls):
    model = from_transformers(name)
    assert_unchanged(model, compiled(model), lambda module: module(TOKENS, use_cache=False).last_hidden_state)
    assert [wrote for _, wrote in calls] == [False, True, True, True, True]
    report = mhc_compile.explain(model, (TOKENS,), {"use_cache": False})
    assert list(map(len, report.chains)) == [4] and report.sites[1].mixer == "layers.0.ffn_hc"
    assert "hand-written in the model" in str(report) and "layers.0.ffn_hc" in report.to_html()
    assert not list(mhc_compile.named_parameters(mhc_compile.prepare(model, (TOKENS,))))
