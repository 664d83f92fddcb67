"""Each private torch API does what the package relies on."""

import _thread
import functools
import gc
import operator
import signal
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mhc_compile import HyperConnection
from mhc_compile.compat import checkpointing, distributed, dynamo, frames, heap, inductor, modes, modules, tensors
from mhc_compile.model import undo
from mhc_compile.runtime import contexts
from tests.models import Block


def test_a_frame_shows_its_modules_inputs_and_breaks():
    block, seen = Block(), []
    block.mlp.breaks = True

    def backend(module, examples):
        frame = dynamo.Frame()
        values = frame.reader(frame.input_sources(module))(frame.locals)
        assert all(value is example for value, example in zip(values, examples, strict=True))
        touched = frame.modules()
        assert all(frame.reader([source])(frame.locals) == [item] for item, source in touched.values())
        keys = {key for node in module.graph.nodes for key in dynamo.module_calls(node)}
        assert {int(key.partition("@")[0]) for key in keys} <= touched.keys()
        assert frame.backend is backend
        assert dynamo.plain_name(frame.code.co_name) == "forward"
        seen.append((frame.resumes, frame.graph_break is not None))
        return module

    torch.compile(block, backend=backend)(torch.randn(2, 16))
    assert seen == [(False, True), (False, True), (True, False), (True, False)]


def test_a_guard_decides_reuse_and_a_restart_traces_again():
    compiles, accept = [], [True]

    def backend(module, examples):
        compiles.append(module)
        if len(compiles) == 1:
            dynamo.Frame().restart()
        dynamo.Frame().guard(lambda scope, was=accept[0]: "x" in scope and accept[0] == was, bool, "test")
        return module

    run = torch.compile(lambda x: x + 1, backend=backend)
    run(torch.ones(1)), run(torch.ones(1))
    assert len(compiles) == 2
    accept[0] = False
    run(torch.ones(1))
    assert len(compiles) == 3


def test_a_guard_hands_on_a_ctrl_c_that_came_before_it_was_entered(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    errors = []
    guard = dynamo._Guard(lambda scope: False, lambda error: errors.append(error) is None)
    calls = [_thread.interrupt_main, functools.partial(guard, {}), functools.partial(guard, {})]
    assert list(map(operator.methodcaller("__call__"), calls)) == [None, True, False]  # no Python code runs in between
    assert list(map(type, errors)) == [KeyboardInterrupt]


def test_a_capture_can_pass_the_recompile_limit():
    compiles = []
    run = dynamo.capture(lambda x, name: x + len(name), lambda module, _: compiles.append(module) or module)
    with dynamo.no_recompile_limit():
        for length in range(12):
            run(torch.ones(1), "a" * length)
    assert len(compiles) == 12


def test_checkpoints_with_side_effects_stay_uncaptured_for_other_backends():
    def run(backend):
        layer, log = nn.Linear(2, 2), []
        function = lambda x: checkpoint(lambda x: log.append(1) or x + layer(x), x, use_reentrant=False)  # noqa: E731
        torch.compile(function, backend=backend)(torch.ones(2)).sum().backward()
        return len(log)

    assert (run("mhc"), run("eager")) == (1, 2)


def test_the_stack_shows_calls_and_functions_and_stops_at_a_backward():
    seen = []

    class Probe(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            context = contexts.current()
            path = [type(call.module) for call in context.call.path]
            seen.append(
                (path, frames.in_backward(), checkpointing.is_inside(), context.options and context.options.tuning)
            )
            return x.sin()

    class Outer(nn.Module):
        def forward(self, x):
            checkpoint(Probe(), x, use_reentrant=False).sum().backward()

    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(contexts.current().function is not None)

    Outer()(torch.ones(1, requires_grad=True))
    assert seen == [([Outer, Probe], False, True, None), ([Probe], True, True, None)]
    torch.compile(Probe(), backend="mhc", options={"recompute": 2})(torch.ones(1))
    assert seen[-1] == ([Probe], False, False, {"recompute": 2})
    assert Opaque.apply(torch.ones(1)) and contexts.current().function is None


def test_what_dynamo_skips():
    assert frames.is_skipped(nn.TransformerEncoderLayer.forward)
    assert not frames.is_skipped(Block.forward)
    with frames.uncompiled():
        assert not torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")()
    assert frames.set_eval_frame(None) is None


def test_our_mode_leaves_the_others_in_order():
    ours, other = modes.Mode(), torch.overrides.BaseTorchFunctionMode()
    with modes.only(ours), other:
        paused = modes.pause()
        assert torch.overrides._get_current_function_mode_stack() == [other]
        modes.resume(paused)
        assert torch.overrides._get_current_function_mode_stack() == [ours, other]
    assert not modes.is_on()


def test_transforms_are_noticed():
    def probe(x):
        with modes.unobserved():
            assert tensors.is_concrete(torch.ones(1))
        return x * modes.is_transformed() * (not tensors.is_concrete(x))

    assert torch.func.vmap(probe)(torch.ones(2)).all() and not modes.is_transformed()
    with torch.autograd.forward_ad.dual_level():
        assert modes.is_transformed()


def test_modules_and_their_wrappers():
    block = Block()
    restore = undo.snapshot(block)
    assert modules.unwrap(torch.compile(block)) is block
    assert modules.child(nn.Sequential(torch.compile(block)), "0.mlp") is block.mlp
    assert modules.plain_path("_orig_mod.a._checkpoint_wrapped_module.b") == "a.b"
    assert not modules.is_compiled(torch.compiler.disable(block.forward))
    assert hasattr(block, modules.REPLICATE)
    block.compile()
    block.register_forward_pre_hook(print)
    assert modules.has_hooks(nn.Sequential(block)) and not modules.has_hooks(block.mlp)
    assert modules.has_forward_pre_hook(block, print)
    modules.remove_hooks(block, print)
    assert not modules.has_forward_pre_hook(block, print)
    block.extra = nn.Parameter(torch.ones(1))
    assert modules.own_weight(block, "extra") is block.extra and modules.owns(block, block.extra)
    assert modules.plain_weights(block) == set(map(id, block.parameters()))
    assert modules.children(block) == list(block.children())
    assert modules.is_lazy(nn.LazyLinear(2)) and not modules.is_lazy(block)
    restore()
    assert not hasattr(block, "extra")


def test_a_hook_on_every_module_leaves_no_trace():
    seen = []
    with modules.after_every_call(lambda module, args, kwargs, result: seen.append(kwargs.keys())):
        nn.Identity()(input=1)
    assert seen == [{"input"}] and not nn.modules.module._has_any_global_hook()
    assert not nn.modules.module._global_forward_hooks_with_kwargs


def test_storage_and_versions():
    tensor = torch.ones(4)
    view, before = tensor[1:], tensors.version(tensor)
    view.mul_(2)
    assert tensors.storage_id(view) == tensors.storage_id(tensor) != tensors.storage_id(tensor.clone())
    assert tensors.base(view) is tensor
    assert tensors.version(tensor) == before + 1
    assert tensors.placement(tensor) is None
    with torch.inference_mode():
        assert tensors.version(torch.ones(1)) is None


def test_a_weak_reference_lasts_while_a_view_holds_the_tensor():
    tensor, died = torch.ones(4), []
    view, reference = tensor[1:], weakref.ref(tensor, died.append)
    del tensor
    gc.collect()
    assert not died
    del view
    assert died == [reference]


def test_symbolic_sizes():
    sizes = []

    def backend(module, examples):
        size = next(node for node in module.graph.nodes if node.op == "call_method").meta["example_value"].shape[0]
        sizes.append((tensors.hint(size), tensors.expression(size).is_Symbol))
        return module

    torch.compile(lambda x: x.sin(), backend=backend, dynamic=True)(torch.ones(7))
    assert sizes == [(7, True)]


def test_inductors_settings():
    assert "max_autotune" in inductor.option_names()
    assert inductor.settings("reduce-overhead", {"max-autotune": True}) == {
        "triton.cudagraphs": True,
        "max_autotune": True,
    }
    with pytest.raises(RuntimeError):
        inductor.settings(None, {"max_autotune": "yes"})


def test_floats_are_found_in_containers_and_attributes():
    a, b, c = torch.ones(3).unbind()
    found = tensors.floats_among([(a, None), {"ids": a.long(), "b": b}, types.SimpleNamespace(c=c, n=1)])
    assert list(map(id, found)) == list(map(id, (a, b, c)))
    assert tensors.are_concrete(a, nn.Parameter(b)) and not tensors.are_concrete(a, FakeTensorMode().from_tensor(b))


def test_edits_are_counted_in_inference_mode():
    with torch.inference_mode():
        with modes.counting_edits():
            tensor = torch.ones(2, requires_grad=True) * 2
        assert torch.is_inference_mode_enabled() and not tensor.requires_grad
        assert tensors.version(tensor.mul_(2)) == 1


def test_selective_checkpointing_can_be_kept_from_seeing_ops():
    def run(x):
        with checkpointing.unselected():
            x = x.sin()
        return x.cos()

    seen = []
    policy = functools.partial(create_selective_checkpoint_contexts, lambda ctx, op, *args: bool(seen.append(op)))
    checkpoint(run, torch.ones(1, requires_grad=True), use_reentrant=False, context_fn=policy)
    assert seen == [torch.ops.aten.cos.default]


def test_a_function_and_its_tensors_hooks_are_noticed():
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert not frames.outside_functions()
            return x.clone()

    result = Same.apply(torch.ones(1, requires_grad=True))
    assert frames.outside_functions() and frames.is_function_forward(Same.forward.__code__)
    assert tensors.is_custom(result.grad_fn) and not tensors.is_custom(result.sin().grad_fn)
    assert not tensors.has_hooks(result)
    result.register_hook(print)
    assert tensors.has_hooks(result)


def test_ordinary_examples():
    seen = []
    torch.func.vmap(lambda row: seen.append(tensors.is_ordinary(row)) or row)(torch.ones(2, 2))
    assert [*seen, tensors.is_ordinary(torch.ones(2).to_sparse()), tensors.is_ordinary(torch.ones(2))] == [0, 0, 1]


@pytest.mark.parametrize("inference", [False, True])
def test_the_quick_allocation_is_an_ordinary_one(inference):
    with torch.inference_mode(inference), torch.device("meta"):
        tensor = tensors.empty_on_cpu((2, 3), (3, 1), torch.bfloat16)
    assert (tensor.shape, tensor.dtype, tensor.device.type) == ((2, 3), torch.bfloat16, "cpu")
    assert tensor.is_contiguous() and tensor.is_inference() == inference


@pytest.mark.inductor
@torch._inductor.config.patch(fx_graph_cache=False)
def test_inductors_code_calls_the_kernels_directly_and_a_profile_names_them(monkeypatch):
    calls = []
    for op in (torch.ops.mhc.forward, torch.ops.mhc.backward):
        monkeypatch.setattr(op, "directly", lambda *args, op=op, run=op.directly: calls.append(op) or run(*args))
    model, x = torch.compile(HyperConnection(8, 0)), torch.randn(3, 4, 8)
    model(x)[1].sum().backward()
    assert calls == [torch.ops.mhc.forward, torch.ops.mhc.backward]
    with torch.profiler.profile() as profile:
        model(x)[1].sum().backward()
    assert [event.name for event in profile.events() if "mhc::" in event.name] == ["mhc::forward", "mhc::backward"]


def test_the_argument_that_takes_an_operators_result():
    @torch.library.custom_op("compat_tests::double_into", mutates_args=("result",))
    def double_into(x: torch.Tensor, result: torch.Tensor) -> None:
        result.copy_(2 * x)

    packet = torch.ops.compat_tests.double_into
    assert tensors.written_argument(packet) == tensors.written_argument(packet.default) == (1, "result")
    assert [tensors.written_argument(item) for item in (torch.ops.aten.add_.Tensor, torch.add, "add_")] == [None] * 3


def test_a_dispatch_mode_sees_ops_and_their_arguments_by_name():
    from mhc_compile.compat import dispatch

    class Noting(dispatch.Mode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((dispatch.is_mutable(op), dispatch.named_arguments(op, args, kwargs or {})["alpha"]))
            return op(*args, **(kwargs or {}))

    seen, x = [], torch.ones(2)
    with Noting():
        x.add(x).add_(x, alpha=3)
    assert seen == [(False, 1), (True, 3)]
    for op in (torch.ops.aten.square.default, torch.ops.aten.silu.default):
        torch.testing.assert_close(dispatch.decomposition(op)(x), op(x))


def test_an_export_finds_the_parameter_behind_a_fake_tensor():
    from mhc_compile.compat import exporting

    found, layer = [], torch.nn.Linear(2, 2)
    layer.register_forward_pre_hook(lambda module, _: found.append(exporting.original(module.bias)))
    torch.export.export(layer, (torch.ones(2),))
    layer(torch.ones(2))
    assert found[0] is layer.bias and found[-1] is None


def test_a_search_of_the_heap_does_not_break_a_tuple_that_another_thread_builds():
    layer, interval = nn.Linear(1, 1), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(1) as pool:
            building = pool.submit(lambda: all(tuple([] for _ in range(200)) for _ in range(3000)))
            while not building.done():
                assert layer in heap.instances(nn.Linear)
            assert building.result()
    finally:
        sys.setswitchinterval(interval)


def test_has_group_follows_the_process_group():
    assert not distributed.has_group()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert distributed.has_group()
    finally:
        torch.distributed.destroy_process_group()
