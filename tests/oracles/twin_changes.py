"""The changes of tests/oracles/twins.py, each of which a plain model ignores.

A change takes a twin and a source of random choices. It makes the same choices for the plain model as for the mHC
model, and returns a few words about them. Some do not suit every model, or each other, as dropout does not suit a split
batch. The plain model shows that, and another is drawn.
"""

import asyncio
import collections
import contextlib
import copy
import ctypes
import functools
import io
import tempfile
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper, checkpoint_wrapper
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import mhc_compile
from tests.oracles.random_models import without_inductor
from tests.oracles.twin_models import TOYS, Net, Toy, directly, flat_forward

MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
SWITCHED = tuple(name for name in TOYS if name != "random")
NETS = tuple(name for name in SWITCHED if name not in ("flat", "siamese"))
ANY = (*TOYS, "zoo")


@dataclass(frozen=True)
class Change:
    name: str
    apply: Callable
    families: tuple[str, ...]
    weight: float  # how often it joins another change
    ordinary: bool  # otherwise a refusal is in order


CHANGES: dict[str, Change] = {}


def change(families=ANY, weight=1.0, ordinary=True, name=None):
    def register(apply):
        CHANGES[name or apply.__name__] = Change(name or apply.__name__, apply, families, weight, ordinary)
        return apply

    return register


class Unsuited(Exception):
    """The model has nothing to which the change applies."""


def pick(draw, choices):
    if not choices:
        raise Unsuited
    return draw.choice(choices)


# Ways to call a function. Like `directly`, each takes the function and then its arguments.


@torch.compiler.disable
def in_thread(function, /, *args, **kwargs):
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def work():
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            return function(*args, **kwargs)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def reentrant(function, /, *args, **kwargs):
    if any(getattr(item, "grad_fn", None) for item in kwargs.values()) and not torch.compiler.is_compiling():
        raise Unsuited  # inside another checkpoint, torch's backward would recurse through the closure for ever
    return checkpoint(lambda *args: function(*args, **kwargs), *args, use_reentrant=True)


def non_reentrant(function, /, *args, **kwargs):
    return checkpoint(function, *args, use_reentrant=False, **kwargs)


def keep_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default, torch.ops.aten.mm.default])


def selective(function, /, *args, **kwargs):
    return checkpoint(function, *args, use_reentrant=False, context_fn=keep_products, **kwargs)


class Recomputed(torch.autograd.Function):
    """A home-made checkpoint of a function of one tensor."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.random = function, torch.get_rng_state()
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng([]):
            torch.set_rng_state(ctx.random)
            ctx.function(x).backward(gradient)
        return None, x.grad


@torch.compiler.disable
def in_function(function, x, /, *args, **kwargs):
    return Recomputed.apply(lambda x: function(x, *args, **kwargs), x)


class Same(torch.autograd.Function):
    """The identity, as `copier` computes it."""

    @staticmethod
    def forward(ctx, copier, x):
        return copier(x)

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient


def by_numpy(x):
    return torch.from_numpy(x.detach().numpy().copy())


def by_pointer(x):
    source, target = x.contiguous(), torch.empty(x.shape, dtype=x.dtype)
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    return target


@torch.compiler.disable
def hidden(copier, function, /, *args, **kwargs):
    """No op leads from the arguments to the function, or from there to the result."""

    def cross(x):
        if x.dtype != torch.float32:
            return x
        return Same.apply(copier, x) if x.requires_grad and torch.is_grad_enabled() else copier(x)

    args, kwargs = tree_map_only(torch.Tensor, cross, (args, kwargs))
    return tree_map_only(torch.Tensor, cross, function(*args, **kwargs))


class NumpyLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        y = x.new_empty(*x.shape[:-1], len(weight))
        y.numpy()[...] = x.detach().numpy() @ weight.detach().numpy().T
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.reshape(-1, len(weight)).T @ x.reshape(-1, x.shape[-1])


@torch.compiler.disable
def numpy_forward(layer, x):
    y = NumpyLinear.apply(x, layer.weight)
    return y if layer.bias is None else y + layer.bias


# Ways to put one of those around a module


class Around(nn.Module):
    def __init__(self, wrapped, way):
        super().__init__()
        self.wrapped, self.way = wrapped, way

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "wrapped":
                raise
            return getattr(self.wrapped, name)

    def forward(self, *args, **kwargs):
        return self.way(self.wrapped, *args, **kwargs)


WRAPPER_NAMES = "wrapped", "_checkpoint_wrapped_module"


def inside(model, path):
    """The module that lay at `path` before any was wrapped."""
    for name in filter(None, path.split(".")):
        model = getattr(model, name)
        while isinstance(model, Around | CheckpointWrapper):
            model = next(model.children())
    return model


def replace(twin, paths, make):
    def edit(model):
        for path in paths:
            parent, _, name = path.rpartition(".")
            setattr(inside(model, parent), name, make(getattr(inside(model, parent), name)))

    twin.edit(edit)
    return " ".join(paths)


def visit(twin, paths, function):
    twin.edit(lambda model: [function(inside(model, path)) for path in paths])
    return " ".join(path or "the model" for path in paths)


def few(twin, draw, paths):
    """One of the paths, or all that hold a module of its class."""
    kind = type(twin.subject.original.get_submodule(path := pick(draw, paths)))
    alike = [path for path in paths if type(twin.subject.original.get_submodule(path)) is kind]
    return [path] if draw.random() < 0.7 else alike


def branches(twin, draw, kinds=nn.Module):
    """Whole branches more often than the layers in them."""
    whole, layers = (
        [path for path in paths if isinstance(twin.subject.original.get_submodule(path), kinds)]
        for paths in (twin.parts.branches, twin.parts.layers)
    )
    return few(twin, draw, whole if whole and draw.random() < 0.8 else layers or whole)


def toys(twin):
    return [path for path, module in twin.subject.original.named_modules() if isinstance(module, Toy)]


def surround(twin, draw, paths, way):
    if draw.random() < 0.6:
        return "wrapper of " + replace(twin, paths, lambda module: Around(module, way))
    return "forward of " + visit(twin, paths, lambda m: setattr(m, "forward", functools.partial(way, m.forward)))


def hides_edits(twin):
    """No op shows of an in-place ReLU that a hidden branch applies to the trunk."""
    twin.may_refuse |= twin.subject.name == "editing"


def around_branches(way, twin, draw):
    twin.may_refuse |= twin.subject.name == "latent" and way in (in_thread, *COPIED.values())  # the skip may be a bias
    if way in (in_thread, in_function):
        hides_edits(twin)
    if twin.subject.name in SWITCHED and draw.random() < 0.3:
        return "calls in " + visit(twin, toys(twin), lambda module: setattr(module, "via", way))
    return surround(twin, draw, branches(twin, draw), way)


def around_blocks(way, twin, draw):
    twin.threaded |= way is in_thread
    return surround(twin, draw, few(twin, draw, twin.parts.blocks), way)


def around_model(way, twin, draw):
    twin.outer.append(way)


def register_ways(target, apply, ways, **options):
    for name, way in ways.items():
        change(name=f"{target}_{name}", **options)(functools.partial(apply, way))


CHECKPOINTS = {"reentrant": reentrant, "non_reentrant": non_reentrant, "selective": selective}
HIDDEN = {"in_thread": in_thread, "in_function": in_function}
COPIED = {copier.__name__: functools.partial(hidden, copier) for copier in (by_numpy, by_pointer)}
register_ways("branch", around_branches, {"wrapped": directly, **CHECKPOINTS, **HIDDEN, **COPIED})
register_ways("block", around_blocks, {"wrapped": directly, **CHECKPOINTS})
register_ways("block", around_blocks, HIDDEN, weight=0.2, ordinary=False)
register_ways("model", around_model, {"in_thread": in_thread, "non_reentrant": non_reentrant})
register_ways("model", around_model, {"reentrant": reentrant}, weight=0.2, ordinary=False)


# Other edits of the model


@change()
def torchs_checkpoint_wrapper(twin, draw):
    paths = branches(twin, draw) if draw.random() < 0.5 else few(twin, draw, twin.parts.blocks)
    return replace(twin, paths, checkpoint_wrapper)


@change(["zoo"])
def librarys_checkpointing(twin, draw):
    options = {"use_reentrant": draw.random() < 0.5}
    if hasattr(twin.model, "set_grad_checkpointing"):
        return twin.edit(lambda model: model.set_grad_checkpointing())
    if not (twin.model.training and getattr(twin.model, "supports_gradient_checkpointing", False)):
        raise Unsuited
    twin.edit(lambda model: model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options))
    return str(options)


@change()
def foreign_kernels(twin, draw):
    def patch(branch):
        for layer in branch.modules():
            if type(layer) is nn.Linear:
                layer.forward = types.MethodType(numpy_forward, layer)

    paths = branches(twin, draw)
    if not any(type(layer) is nn.Linear for layer in inside(twin.model, paths[0]).modules()):
        raise Unsuited
    return visit(twin, paths, patch)


script = getattr(torch.jit, "script", copy.copy)  # torch 2.16 has none


@change()
def branch_scripted(twin, draw):
    hides_edits(twin)
    return replace(twin, branches(twin, draw, nn.Sequential | nn.Linear | nn.Conv2d), script)


@change(SWITCHED)
def branch_rebuilt(twin, draw):
    """Another container takes over the layers, and may be scripted."""
    finish = draw.choice([script, script, nn.Module.cpu])
    if finish is script:
        hides_edits(twin)
    paths = branches(twin, draw, nn.Sequential)
    replace(twin, paths, lambda old: finish(nn.Sequential(collections.OrderedDict(old.named_children()))))
    return " ".join(paths) + ", scripted" * (finish is script)


@change(SWITCHED)
def branch_by_step(twin, draw):
    """A spare branch's `step` only returns zeros, so nothing shows that it ran."""
    twin.may_refuse |= any(getattr(item, "spare", None) is True for item in twin.subject.original.modules())
    paths = toys(twin) if draw.random() < 0.5 else [draw.choice(twin.parts.blocks or [""])]
    return visit(twin, paths, lambda module: setattr(module, "stepping", True))


def by_forward(branch, x):
    return branch.forward(x)


@change(SWITCHED)
def branch_by_forward(twin, draw):
    visit(twin, toys(twin), lambda module: setattr(module, "via", by_forward))


@change(["flat"], ordinary=False)
def forward_respelled(twin, draw):
    visit(twin, [""], lambda model: setattr(model, "forward", types.MethodType(flat_forward, model)))


@change(["flat", "serial"], ordinary=False)
def unused_block_deleted(twin, draw):
    def delete(model):
        del model.blocks[model.spare]
        model.spare = None

    if twin.model.spare is None:
        raise Unsuited
    twin.edit(delete)
    twin.compares_weights = False


def view(x):
    return x.view_as(x)


def viewed_in_function(x):
    return Same.apply(view, x)


def times_one(x):
    return x * 1.0


def plus_zeros(x):
    return x + torch.zeros(x.shape[-1])


def edited_by_row(x):
    x = x.clone()
    for row in range(len(x)):
        x[row, 0] += 0.0
    return x


def cast_and_back(x):
    return x.double().to(x.dtype)


def printed(x):
    str(x)
    return x


def broken(x):
    torch._dynamo.graph_break()
    return x


def on_output(function, module, args, output):
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)


def hook(twin, paths, function):
    return visit(twin, paths, lambda module: module.register_forward_hook(functools.partial(on_output, function)))


@change(weight=2)
def idle_hook(twin, draw):
    function = draw.choice([view, viewed_in_function, times_one, plus_zeros, edited_by_row, cast_and_back, printed])
    paths = branches(twin, draw) if draw.random() < 0.3 else few(twin, draw, twin.parts.blocks)
    return f"{function.__name__} after {hook(twin, paths, function)}"


# Other ways in


@change()
def bound_forward(twin, draw):
    twin.entry = lambda model: model.forward


@change(NETS)
def through_encode(twin, draw):
    twin.entry = lambda model: lambda x, *caches: model.finish(model.encode(x, *caches), x)


@change(["serial", "decoder"], ordinary=False)
def adds_spelled_by_the_parent(twin, draw):
    twin.entry, twin.may_warn = lambda model: model.inline, True


@change(["siamese"])
def encoder_alone(twin, draw):
    twin.entry = lambda model: lambda x: model.encoder(x) * model.encoder(x.flip(1))


@change(weight=0.5)
def functional_call(twin, draw):
    def entry(model):
        tensors = {name: parameter.clone() for name, parameter in model.named_parameters()}
        return lambda *args, **kwargs: torch.func.functional_call(model, tensors, args, kwargs)

    twin.entry = entry


# Other ways to feed the input. A feed takes the model's call, then its arguments.


@change(weight=2)
def split_batch(twin, draw):
    feed = twin.feed

    def by_row(run, args, kwargs):
        size = len(next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)))
        rows = [tree_map_only(torch.Tensor, lambda x, i=i: x[i : i + 1], (args, kwargs)) for i in range(size)]
        return torch.cat([feed(run, *row) for row in rows])

    twin.feed = by_row


@change(["sparse"], weight=3)
def token_by_token(twin, draw):
    twin.feed = lambda run, args, kwargs: torch.cat([run(token) for token in args[0].split(1, 1)], 1)


@change(["flat", "serial"], weight=0.3, ordinary=False)
def jagged_batch(twin, draw):
    def feed(run, args, kwargs):
        return torch.stack(run(torch.nested.as_nested_tensor(list(args[0]), layout=torch.jagged)).unbind())

    twin.feed = feed


def prompt_and_tokens(x):
    return x.split([x.shape[1] - 2, 1, 1], 1)


@change(["decoder"], weight=3)
def decoded(twin, draw):
    def feed(run, args, kwargs):
        caches = [{} for _ in range(6)]
        return torch.cat([run(part, caches) for part in prompt_and_tokens(args[0])], 1)

    twin.feed = feed


@change(["decoder"], weight=3)
def decoded_by_step(twin, draw):
    decoded(twin, draw)
    twin.entry = lambda model: model.step


@change(["language"], weight=3)
def decoded_with_past(twin, draw):
    def feed(run, args, kwargs):
        past, logits = None, []
        for part in prompt_and_tokens(kwargs["input_ids"]):
            output = run(input_ids=part, past_key_values=past, use_cache=True)
            past = output.past_key_values
            logits.append(output.logits)
        return torch.cat(logits, 1)

    twin.feed = feed


@change(["mixed", "language"])
def input_as_parameter(twin, draw):
    def feed(run, args, kwargs):
        if args:
            return run(nn.Parameter(args[0].detach()))
        embeddings = twin.model.get_input_embeddings()(kwargs["input_ids"])
        return run(inputs_embeds=nn.Parameter(embeddings.detach()), use_cache=False).logits

    twin.feed, twin.compares_weights, twin.compares_input = feed, False, False


# Compiling


def options_to_compile(twin, draw):
    name, dynamic = draw.choice(["mhc"] * 6 + ["another"] * 3 + ["aot_eager"]), draw.choice([None] * 5 + [True])
    backend = name if name == "aot_eager" or (name == "mhc" and twin.has_mixers) else without_inductor
    return {"backend": backend, "dynamic": dynamic}, name + ", dynamic" * bool(dynamic)


@change(weight=0.7)
def compiled(twin, draw):
    twin.compiles, words = options_to_compile(twin, draw)
    return words


@change(TOYS, weight=0.3)
def parts_compiled(twin, draw):
    options, words = options_to_compile(twin, draw)
    paths = few(twin, draw, twin.parts.blocks) if draw.random() < 0.7 else branches(twin, draw)
    return f"{words}: {visit(twin, paths, lambda module: module.compile(**options))}"


@change(SWITCHED, weight=0.5)
def break_after_an_op(twin, draw):
    owners = [path for path in toys(twin) if isinstance(twin.subject.original.get_submodule(path), Net)]
    paths = few(twin, draw, draw.choice([owners, twin.parts.blocks or owners, toys(twin)]))
    point = draw.randrange(2 if paths == owners else 4)
    betweens = [getattr(twin.subject.original.get_submodule(path), "between", None) for path in paths]
    twin.may_refuse |= point == 0 and "swish" in betweens  # the next graph cannot know that the gate is per stream
    where = visit(twin, paths, lambda module: setattr(module, "cuts", (point,)))
    return f"point {point} of {where}; {compiled(twin, draw)}"


@change(weight=0.2)
def break_after_a_module(twin, draw):
    return f"{hook(twin, [draw.choice(twin.parts.called)], broken)}; {compiled(twin, draw)}"


# Earlier calls


@change(weight=8)
def called_before(twin, draw):
    """Most often in the mode of the call that counts, since a cache is likely to be keyed by it."""
    modes = [draw.choice([twin.mode, draw.choice(list(MODES))]) for _ in range(draw.randint(1, 2))]
    for mode in modes:
        twin.observe(mode)
    return " ".join(modes)


@change()
def called_under_autocast(twin, draw):
    with torch.autocast("cpu"), torch.no_grad():
        twin.model(*twin.subject.args, **twin.subject.kwargs)


@change()
def called_with_one_row(twin, draw):
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x[:1], (twin.subject.args, twin.subject.kwargs))
    with MODES[twin.mode]():
        twin.model(*args, **kwargs)


@change()
def called_in_the_other_training_mode(twin, draw):
    twin.model.train(not twin.model.training)
    twin.observe(twin.mode)
    twin.model.train(not twin.model.training)


@change(TOYS, weight=0.2)
def called_compiled(twin, draw):
    before, words = twin.compiles, compiled(twin, draw)
    twin.observe(twin.mode)
    twin.compiles = before
    return words


class Interrupt(KeyboardInterrupt):
    pass


@change()
def interrupted_before(twin, draw):
    def interrupt(module, args, output):
        raise Interrupt

    module = inside(twin.model, path := draw.choice(twin.parts.called))
    with module.register_forward_hook(interrupt), contextlib.suppress(Interrupt), MODES[twin.mode]():
        twin.model(*twin.subject.args, **twin.subject.kwargs)
    return path


@change()
def called_while_disabled(twin, draw):
    with twin.disabled(), MODES[twin.mode]():
        twin.model(*twin.subject.args, **twin.subject.kwargs)


@change(weight=0.5)
def disabled_by_two_tasks(twin, draw):
    async def task(turns):
        with twin.disabled():
            for _ in range(turns):
                await asyncio.sleep(0)

    async def both():
        await asyncio.gather(task(1), task(2))

    asyncio.run(both())


@change(weight=0.5)
def disabled_in_another_thread(twin, draw):
    """The thread is still inside its block during the call."""

    def way(function, /, *args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            pool.submit((block := twin.disabled()).__enter__).result()
            try:
                return function(*args, **kwargs)
            finally:
                pool.submit(block.__exit__, None, None, None).result()

    twin.outer.append(way)


# Copies


@change()
def deep_copy(twin, draw):
    twin.model = copy.deepcopy(twin.model)


@change(weight=0.5)
def shallow_copy(twin, draw):
    if twin.edits:
        raise Unsuited  # a forward that an edit set would call the original
    twin.model = copy.copy(twin.model)


@change(weight=0.5)
def copied_while_disabled(twin, draw):
    with twin.disabled():
        deep_copy(twin, draw)


@change()
def pickled(twin, draw):
    torch.save(twin.model, file := io.BytesIO())
    twin.model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@change(weight=0.5)
def cast_to_double_and_back(twin, draw):
    twin.model.double().float()


@change()
def saved_and_loaded(twin, draw):
    model = twin.rebuilt()
    if twin.has_mixers:
        with tempfile.TemporaryDirectory() as folder:
            mhc_compile.save(twin.model, path := Path(folder, "model.safetensors"))
            mhc_compile.load(model, path)
    else:
        model.load_state_dict(twin.model.state_dict())
    twin.model = model


@change()
def state_dict_loaded(twin, draw):
    state = copy.deepcopy(twin.model.state_dict())
    twin.model = twin.model if (itself := draw.random() < 0.3) else twin.rebuilt()
    twin.model.load_state_dict(state)
    return "into itself" * itself
