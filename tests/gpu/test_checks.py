"""A kernel that is wrong, does not fit or does not build cannot train a model. Each is broken here on purpose."""

import importlib.abc
import os
import sys
import threading
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import simulator
from mhc_compile import HyperConnection, MHCError, MHCWarning, explain, kernels
from mhc_compile.definition import Rule
from mhc_compile.kernels import checked, reference, variants
from mhc_compile.kernels.variants import Variant
from tests.gpu.twins import X, assert_trains_alike, compiled, pair
from tests.models import WIDTH, Net

pytest.importorskip("triton")

import triton

from mhc_compile.kernels.triton import coefficients, fused, launches, runtime, step, sums, tiles, tuning

WRITE = Variant(Rule(iterations=2), WIDTH, torch.device("cuda", 0), torch.float32)._replace(
    branch_dtype=torch.float32, blends=(False,)
)


def forget():
    """As a new process would have."""
    for cached in (kernels.load, launches.cached, runtime.chip):
        cached.cache_clear()
    step._rehearsed.clear()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MHC_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache"
    forget()


@pytest.fixture
def comparisons(monkeypatch):
    made, errors = [], variants.errors
    monkeypatch.setattr(variants, "errors", lambda variant, path: made.append(variant) or errors(variant, path))
    return made


def spoil(monkeypatch, kernel, result, change, when=lambda arguments: True):
    """After each launch of the kernel, one of its results is changed."""
    call = runtime.Launch.__call__

    def spoiled(launch, *arguments):
        call(launch, *arguments)
        named = dict(zip(launch.kernel.arg_names, arguments, strict=False)) | launch.constants
        if launch.kernel is kernel and named[result] is not None and when(named):
            change(named[result])

    monkeypatch.setattr(runtime.Launch, "__call__", spoiled)


def assert_falls_back(cause, run=lambda net: net):
    net, twin = pair(Net(depth=1))
    run = run(net.cuda())
    with pytest.warns(MHCWarning) as caught:
        for _ in range(2):
            assert_trains_alike(net, run, twin)
    (warning,) = (str(item.message) for item in caught if item.category is MHCWarning)
    assert cause in warning and "plain path" in warning
    return net


def nudge(tensor):
    tensor.view(-1)[-1] += 0.02 * tensor.abs().max()


@pytest.mark.gpu
def test_a_sound_kernel_is_compared_once_and_the_verdict_is_kept(cache, comparisons):
    for _ in range(2):
        assert kernels.load("auto").path(WRITE) == step.Tiled()
    forget()
    assert kernels.load("auto").path(WRITE._replace(device=torch.device("cuda", torch.cuda.device_count() - 1)))
    assert comparisons == [WRITE] and len(list(cache.glob("passed/*"))) == 1


def test_another_card_is_compared_anew(comparisons, monkeypatch):
    checked.verified(WRITE)
    monkeypatch.setattr(runtime, "card", lambda device: "another")
    checked.verified(WRITE)
    assert len(comparisons) == 2


@pytest.mark.parametrize("blocked", ["", "passed"])
def test_a_cache_that_cannot_be_written_is_harmless(cache, blocked):
    (cache / blocked).parent.mkdir(exist_ok=True)
    (cache / blocked).write_text("a file in the folder's place")
    assert checked.verified(WRITE) == step.Tiled()


@pytest.mark.parametrize(
    ("kernel", "result", "change", "named"),
    [
        (fused.write_project, "written", nudge, "written streams"),
        (coefficients.read, "gates", lambda gates: gates[..., 4:].copy_(gates[..., 4:].roll(1, -1)), "gates"),
        (coefficients.read, "out", lambda read: read[-1].fill_(torch.nan), "read"),
        (fused.gradients, "d_branch", nudge, "gradient of the branch"),
        (sums.add_partials, "totals", lambda totals: totals[0].zero_(), "gradient of the scale"),
    ],
    ids=["one value", "matrix", "NaN", "backward", "a sum"],
)
def test_a_wrong_result_is_named_and_leaves_no_verdict(cache, monkeypatch, kernel, result, change, named):
    spoil(monkeypatch, kernel, result, change)
    with pytest.raises(MHCError, match=f"wrong results.* the {named} is off"):
        checked.verified(WRITE)
    assert not list(cache.glob("passed/*"))


def test_a_wrong_kernel_does_not_train_a_model(monkeypatch):
    spoil(monkeypatch, fused.gradients, "d_streams", torch.Tensor.neg_)
    net = assert_falls_back("wrong results")
    assert {site.kernels for site in explain(net, (X.cuda(),)).sites} == {"reference"}


def test_a_kernel_that_is_wrong_only_deep_in_a_block(monkeypatch):
    spoil(monkeypatch, fused.replay, "d_pre", torch.Tensor.neg_, lambda named: len(named["branches"]) == 2)
    assert_falls_back("wrong results")


def test_asking_for_triton_by_name_raises(monkeypatch):
    spoil(monkeypatch, coefficients.read, "out", nudge)
    layer = HyperConnection(WIDTH, 0, iterations=2, kernels="triton", device="cuda")
    for _ in range(2):
        with pytest.raises(MHCError, match=r'wrong results.*kernels="auto"'):
            layer(torch.ones(1, 4, WIDTH, device="cuda"))


@pytest.fixture
def uncompiled():
    with mock.patch.dict(fused.write_project.device_caches, clear=True):
        yield


def failing_compiles(monkeypatch, when):
    compile_kernel, failed = triton.compiler.compile, []

    def flaky(*args, **kwargs):
        if triton.compiler.compile is flaky and when():  # a kernel keeps the function that it first saw
            failed.append(SystemError("out of ink"))
            raise failed[-1]
        return compile_kernel(*args, **kwargs)

    monkeypatch.setattr(triton.compiler, "compile", flaky)
    return failed


def test_a_failed_build_falls_back_despite_a_verdict_and_is_not_kept(monkeypatch):
    checked.verified(WRITE)
    with mock.patch.dict(fused.write_project.device_caches, clear=True), monkeypatch.context() as patch:
        failing_compiles(patch, lambda: True)
        assert_falls_back("out of ink")
    forget()
    assert kernels.load("auto").path(WRITE) is not reference


def test_a_passing_failure_on_a_thread_is_compiled_again(monkeypatch, uncompiled):
    failed = failing_compiles(monkeypatch, lambda: threading.current_thread().name.startswith("ThreadPool"))
    assert kernels.load("auto").path(WRITE) is not reference and failed


def test_threads_compile_a_whole_block_ahead(monkeypatch):
    with mock.patch.dict(fused.replay.device_caches, clear=True):
        failed = failing_compiles(monkeypatch, lambda: not threading.current_thread().name.startswith("ThreadPool"))
        checked.verified(WRITE._replace(blends=(False, False)))
        assert len(fused.replay.device_caches[0][0]) == 2 and not failed


def shared_memory(monkeypatch, limit):
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda device: limit)


def test_a_kernel_that_does_not_fit_takes_smaller_tiles(monkeypatch):
    needed = {kernel().name: kernel().metadata.shared for kernel in step.rehearse(sample(), ())}
    largest = max(needed, key=needed.get)
    shared_memory(monkeypatch, needed[largest] - 1)
    with mock.patch.dict(getattr(fused, largest).device_caches, clear=True):
        path = kernels.load("auto").path(WRITE)
        assert dict(path.overrides)[largest] != tiles.table(runtime.chip(WRITE.device))[largest, 4]
        assert all(error.is_tolerable for error in variants.errors(WRITE, path))


def sample():
    return variants.Sample.of(WRITE).to(WRITE.device)


def test_no_tile_fits(monkeypatch, uncompiled):
    shared_memory(monkeypatch, 64)
    monkeypatch.setattr(tiles, "smaller", lambda *_: None)  # which spares compiling each tile on the way there
    assert_falls_back("No tile")


def test_without_triton():
    """As in torch's CUDA wheels for Windows."""

    class Absent(importlib.abc.MetaPathFinder):
        def find_spec(self, name, *_):
            if name == "triton":
                raise ModuleNotFoundError("No module named 'triton'", name=name)

    with mock.patch.dict(sys.modules), mock.patch.object(sys, "meta_path", [Absent(), *sys.meta_path]):
        for name in [name for name in sys.modules if name.startswith(("triton", "mhc_compile.kernels.triton"))]:
            del sys.modules[name]
        assert_falls_back("No module named 'triton'")
        with pytest.raises(MHCError, match="Install triton"):
            kernels.require("triton", Rule(), WRITE.device, WRITE.dtype)


def test_without_a_c_compiler(tmp_path):
    """As in a slim serving image. Triton's own driver builds its launcher at first use."""
    from triton.backends.nvidia.driver import libcuda_dirs

    folder = simulator.folder().name if simulator.is_running() else libcuda_dirs()[0]
    bare = {"PATH": "", "TRITON_LIBCUDA_PATH": folder, "TRITON_CACHE_DIR": str(tmp_path)}
    with mock.patch.dict(os.environ, bare), mock.patch.object(triton.runtime.driver, "_active", None):
        os.environ.pop("CC", None)
        with mock.patch.object(triton.runtime.driver, "_default", None):
            assert_falls_back("Failed to find C compiler")


def test_the_check_leaves_no_trace_and_feels_no_context(comparisons):
    layer = HyperConnection(WIDTH, 0, iterations=2, device="cuda")
    streams = torch.randn(1, 4, WIDTH, device="cuda", requires_grad=True)
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    with torch.autocast("cuda"), torch.autocast("cpu"), torch.device("meta"):
        read = checkpoint(lambda streams: layer(streams)[1], streams, use_reentrant=False)
    read.sum().backward()  # the recomputation must save what the first run did
    assert comparisons and all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))


def test_an_unchecked_kernel_is_not_captured(comparisons):
    layer = HyperConnection(WIDTH, 0, iterations=2, device="cuda")
    plain = HyperConnection(WIDTH, 0, iterations=2, device="cuda", kernels="reference")
    streams, graph = torch.randn(1, 4, WIDTH, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = plain(streams)[1]
        with pytest.warns(MHCWarning, match="before the capture"), torch.cuda.graph(graph):
            read = layer(streams)[1]
        graph.replay()
        assert not comparisons
        torch.testing.assert_close(read, expected)
        torch.testing.assert_close(layer(streams)[1], expected)
    assert comparisons


def test_a_tuned_tile_is_checked_and_gives_way_if_it_is_wrong(monkeypatch):
    tile = tiles.TILES["read", 4]._replace(warps=2)
    tuning.save(WRITE, (("read", tile),))
    assert checked.verified(WRITE).overrides == (("read", tile),)
    monkeypatch.setattr(runtime, "card", lambda device: "another")
    tuning.save(WRITE, (("read", tile),))
    spoil(monkeypatch, coefficients.read, "out", nudge, lambda named: named["num_warps"] == 2)
    with pytest.warns(MHCWarning, match="tuning file .* is ignored.*wrong results"):
        assert checked.verified(WRITE) == step.Tiled()


@pytest.mark.inductor
def test_a_fallback_in_a_graph_is_traced_and_no_cache_keeps_it(monkeypatch):
    with monkeypatch.context() as patch:
        spoil(patch, fused.gradients, "d_streams", torch.Tensor.neg_)
        code = run_and_get_code(assert_falls_back, "wrong results", compiled)[1]
    assert code and not any("torch.ops.mhc" in text for text in code)
    forget()
    torch.compiler.reset()
    net, twin = pair(Net(depth=1))
    code = run_and_get_code(assert_trains_alike, net.cuda(), compiled(net), twin)[1]
    assert code and all("torch.ops.mhc" in text for text in code)


def test_a_compiled_layer_falls_back_in_its_graph(monkeypatch):
    spoil(monkeypatch, coefficients.read, "out", nudge)
    layer, graphs = HyperConnection(WIDTH, 0, iterations=2, device="cuda"), []
    run = torch.compile(layer, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    with pytest.warns(MHCWarning, match="wrong results"):
        run(torch.ones(1, 4, WIDTH, device="cuda"))
    assert "'reference'" in graphs[0]
