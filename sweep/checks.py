"""The checks. Each takes a model with or without mixers, and gives the errors of the tensors that it compared."""

import copy
import gc
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch import Tensor, nn
from torch._inductor import compile_fx
from torch.utils._pytree import tree_map_only

import mhc_compile
from sweep.models import Case, describe
from sweep.outputs import Tensors, distances, floats, ordinary, run, seed
from sweep.results import Result, Settings, Verdict
from sweep.weights import calibrate

VISIBLE = 10  # random mixers must move an output by this many tolerances
MARGIN = 10  # an error may be this many times the plain model's own
NUDGE = 2e-6  # a relative change of the weights that stands for rounding
MAX_ROUNDING = 2e-2  # no larger error is put down to it
STEPS = 2  # tokens decoded from the cache
CACHES = "cache", "past_key_values", "cache_params", "state", "mems"
PER_TOKEN = "input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "image_attention_mask", "bbox"

Errors = dict[str, float]
Check = Callable[[nn.Module, Case], Errors]


def modes(model: nn.Module, case: Case) -> Errors:
    expected, errors = run(model, case.inputs), {}
    for turn, mode in enumerate([torch.enable_grad, torch.inference_mode, torch.no_grad] * 2):
        with mode():
            actual = run(model, case.inputs)
        errors |= _labelled(f"call {turn + 2} under {mode.__name__}", distances(actual, expected))
    return errors


def split_batch(model: nn.Module, case: Case) -> Errors:
    def half(which: int) -> Tensors:
        return run(model, {k: v.chunk(2)[which] if isinstance(v, Tensor) else v for k, v in case.inputs.items()})

    whole, first, second, joined = run(model, case.inputs), half(0), half(1), {}
    for name in whole.keys() & first.keys() & second.keys():
        axes = [axis for axis, (a, b) in enumerate(zip(whole[name].shape, first[name].shape, strict=False)) if a != b]
        if len(axes) == 1:  # a loss has no batch axis, and a matrix of similarities has two
            joined[name] = torch.cat([first[name], second[name]], axes[0])
    return distances(joined, {name: whole[name] for name in joined})


def cached_decoding(model: nn.Module, case: Case) -> Errors:
    key = "decoder_input_ids" if "decoder_input_ids" in case.inputs else "input_ids"
    if key not in case.inputs:
        return {}
    inputs, tokens = case.inputs | {"use_cache": True}, case.inputs[key]
    if key == "input_ids" and "attention_mask" in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["attention_mask"])
    aligned = [key] if key != "input_ids" else [name for name in PER_TOKEN if name in inputs]
    start = tokens.shape[1] - STEPS

    seed()
    output = model(**inputs | {name: inputs[name][:, :start] for name in aligned})
    field = next((name for name in CACHES if getattr(output, name, None) is not None), None)
    if field is None:
        return {}
    name, expected = next(iter(run(model, inputs).items()))
    steps = []
    for place in range(start, tokens.shape[1]):
        step = dict(inputs) if key != "input_ids" else {"use_cache": True}  # images and sound are in the cache
        # The mask hides nothing, and models disagree on whether it covers the cache.
        step |= {k: inputs[k][:, place : place + 1] for k in aligned if k != "attention_mask"}
        seed()
        output = model(**step | {field: getattr(output, field)})
        steps.append(floats(output)[name])
        if steps[-1].shape[1] != 1:
            raise ValueError(f"one token gives an output of shape {tuple(steps[-1].shape)}")
    return distances({name: torch.cat(steps, 1)}, {name: expected[:, -STEPS:]})


def checkpointing(model: nn.Module, case: Case) -> Errors:
    if getattr(model, "supports_gradient_checkpointing", False):
        enable, disable = model.gradient_checkpointing_enable, model.gradient_checkpointing_disable
    elif hasattr(model, "set_grad_checkpointing"):
        enable, disable = (partial(model.set_grad_checkpointing, switch) for switch in (True, False))
    else:
        return {}
    with _training(model):
        expected = _step(model, model, case)
    try:
        enable()
        with _training(model):
            return _compare_steps(_step(model, model, case), expected)
    finally:
        disable()


def reload(model: nn.Module, case: Case) -> Errors:
    other = case.make()
    if _mixers(model):
        with tempfile.TemporaryDirectory() as folder:
            mhc_compile.save(model, Path(folder, "model.safetensors"))
            mhc_compile.load(other, Path(folder, "model.safetensors"))
    else:
        other.load_state_dict(model.state_dict())
    return distances(run(other, case.inputs), run(model, case.inputs))


def compiled(model: nn.Module, case: Case, ours: nn.Module, aot_eager: bool) -> Errors:
    """Outputs and gradients against eager ones. Any model but `ours` is the plain twin, and gets torch's backend."""
    backend = "mhc" if model is ours else "aot_eager" if aot_eager else "inductor"
    torch.compiler.reset()
    expected = _step(model, model, case)
    with torch._inductor.config.patch(fallback_random=True), _without_code_generation() if aot_eager else nullcontext():
        return _compare_steps(_step(torch.compile(model, backend=backend), model, case), expected)


def fresh(model: nn.Module, case: Case, expected: Tensors) -> Errors:
    """A mixer's epsilons act like rounding errors, so the plain model's yardstick is a nudge of that size."""
    if _mixers(model):
        return distances(run(model, case.inputs), expected)
    with _nudged(model):
        return distances(run(model, case.inputs), expected)


@torch.no_grad()
def judge(case: Case, plain: Callable[[], Case], result: Result, settings: Settings) -> None:
    """Give the model mixers, run the checks and fill in `result`. `plain` builds the model again, without mixers."""
    model, before = case.model, run(case.model, case.inputs)
    apply = partial(_apply, case=case, plain=cache(plain), result=result, tolerance=settings.tolerance)
    gc.freeze()  # prepare scans the heap
    try:
        with torch.enable_grad():
            mhc_compile.prepare(model, (), case.inputs)
    except Exception as error:
        if isinstance(error, mhc_compile.MHCError) and "no residual add" in str(error):
            result.verdict = Verdict.NO_RESIDUALS
        else:
            result.add(_blame(error), f"prepare: {describe(error)}", error)
        return
    result.mixers = sum(name.endswith("weight") for name in _mixers(model))
    if result.mixers:
        apply("fresh mixers", partial(fresh, expected=before))
        _randomise(model)
        try:
            result.effect = max(distances(run(model, case.inputs), before).values())
            calibrate(model, case.inputs)
        except Exception as error:
            result.add(_blame(error), f"random mixers: {describe(error)}", error)
            return
        if result.effect < VISIBLE * settings.tolerance:
            result.add(Verdict.INSENSITIVE, f"random mixers move the output by only {result.effect:.1e}")
        for check in modes, split_batch, cached_decoding, reload, checkpointing:
            apply(check.__name__.replace("_", " "), check)
    else:
        result.verdict = Verdict.SPELLED
    if result.name in settings.compiled:
        apply("compiled", partial(compiled, ours=model, aot_eager=settings.aot_eager))


def _apply(name: str, check: Check, case: Case, plain: Callable[[], Case], result: Result, tolerance: float) -> None:
    """Run one check. Only if it fails does it run on the plain model too, as the yardstick for each tensor."""
    errors, raised = _attempt(check, case)
    allowed = dict.fromkeys(errors, tolerance)
    if raised or max(errors.values(), default=0) > tolerance:
        plain_errors, plain_raised = _attempt(check, plain())
        if plain_raised:
            result.left_out[name] = f"the plain model raises {describe(plain_raised)}"
            return
        if raised:
            result.add(_blame(raised), f"{name}: {describe(raised)}", raised)
            return
        worst_plain = max(plain_errors.values(), default=0)  # stands in for the mixers' gradients
        own = {key: plain_errors.get(key, worst_plain if "mhc" in key else 0) for key in errors}
        least = max(tolerance, _rounding(case))
        allowed = {key: max(least, MARGIN * error) for key, error in own.items() if MARGIN * error <= MAX_ROUNDING}
        if excused := len(errors) - len(allowed):
            result.left_out[name] = (
                f"the plain model is off by {worst_plain:.1e}, in {excused} of {len(errors)} tensors"
            )
    if allowed:
        worst = max(allowed, key=lambda key: errors[key] / allowed[key])
        result.errors[name] = errors[worst]
        if errors[worst] > allowed[worst] and _holds_in_float64(check, case, allowed):
            result.loosened[name] = errors[worst]
        elif errors[worst] > allowed[worst]:
            result.add(Verdict.WRONG, f"{name}: off by {errors[worst]:.1e} at {worst}")
        elif errors[worst] > tolerance:
            result.loosened[name] = allowed[worst]


def _holds_in_float64(check: Check, case: Case, allowed: Errors) -> bool:
    """Rounding can flip a discrete choice, such as a codec's nearest code, when the batch has another size."""
    if check is not split_batch:
        return False
    inputs = tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, case.inputs)
    errors, raised = _attempt(check, replace(case, model=copy.deepcopy(case.model).double(), inputs=inputs))
    return not raised and all(errors[key] <= limit for key, limit in allowed.items())


def _rounding(case: Case) -> float:
    """How far rounding can move the output. Random mixers can make a deep conv net far touchier than the plain one."""
    try:
        expected = run(case.model, case.inputs)
        with _nudged(case.model):
            moved = distances(run(case.model, case.inputs), expected)
        if any(distances(run(case.model, case.inputs), expected).values()):
            return 0.0  # calls that disagree are a fault, and must not excuse it
    except Exception:
        return 0.0
    return min(max(moved.values()), MAX_ROUNDING)


@contextmanager
def _nudged(model: nn.Module) -> Iterator[None]:
    parameters = [(parameter, parameter.clone()) for parameter in model.parameters() if parameter.is_floating_point()]
    try:
        for parameter, _ in parameters:
            parameter.mul_(1 + NUDGE * (1 + torch.randn_like(parameter)))
        yield
    finally:
        for parameter, saved in parameters:
            parameter.copy_(saved)


def _attempt(check: Check, case: Case) -> tuple[Errors, Exception | None]:
    try:
        return check(case.model, case), None
    except Exception as error:
        return {}, error


def _blame(error: BaseException | None) -> Verdict:
    """Dynamo wraps what a backend raises."""
    while error is not None and not isinstance(error, mhc_compile.MHCError):
        error = getattr(error, "inner_exception", error.__cause__)
    return Verdict.CRASHED if error is None else Verdict.REFUSED


def _mixers(model: nn.Module) -> Tensors:
    return dict(mhc_compile.named_parameters(model))


def _randomise(model: nn.Module) -> None:
    """Fresh mixers hide every mixing bug."""
    seed(1)
    for name, parameter in _mixers(model).items():
        parameter.normal_(std=parameter.shape[-1] ** -0.5 if name.endswith("weight") else 0.7)


def _labelled(label: str, errors: Errors) -> Errors:
    return {f"{name} ({label})": error for name, error in errors.items()}


@contextmanager
def _without_code_generation() -> Iterator[None]:
    """Inductor still runs AOTAutograd and its partitioner, but the graphs that come out run as they are."""

    def interpret(graph: torch.fx.GraphModule, *args: object, **kwargs: object) -> Callable:
        return make_boxed_func(graph.forward)

    with (
        mock.patch.object(compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=interpret)),
        torch._functorch.config.patch(enable_autograd_cache=False),  # its keys do not tell this from real code
    ):
        yield


@contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    """Train mode, after which the running statistics are put back."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        model.train()
        yield
    finally:
        model.eval()
        for buffer, saved in buffers:
            buffer.copy_(saved)


@torch.enable_grad()
def _step(call: Callable, model: nn.Module, case: Case) -> tuple[Tensors, Tensors]:
    """The outputs, and the gradients under a seeded loss."""
    model.zero_grad()
    outputs, generator = run(call, case.inputs), torch.Generator()
    terms = [ordinary(y) * torch.randn(y.shape, generator=generator.manual_seed(2)) for y in outputs.values()]
    loss = sum(term.sum() for term in terms)
    if loss.requires_grad:
        loss.backward()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    model.zero_grad()
    return outputs, floats(gradients, "gradient")


def _compare_steps(actual: tuple[Tensors, Tensors], expected: tuple[Tensors, Tensors]) -> Errors:
    """Some gradients are rounding noise around 0, as a key's bias is, so the largest one sets a floor."""
    sizes = (gradient.abs().max().item() for gradient in expected[1].values())
    floor = 0.1 * max((size for size in sizes if math.isfinite(size)), default=0)
    return distances(actual[0], expected[0]) | distances(actual[1], expected[1], max(floor, 1e-6))
