"""Twins: a change that the plain model ignores leaves the mHC model as it is, or raises an MHCError.

A seed gives a model, a grad mode and one to three changes. The model gets random mixers twice over. One twin is changed
and called in that mode, the other is called once, eagerly and with gradients. No reference implementation is needed.
For one seed in seven the other twin is the plain model, and the first has fresh or disabled mixers.

python -m tests.oracles.twins FIRST COUNT checks that many seeds, and prints each one whose twins are not equal. With a
count of 1 it also prints the traceback. A seed's meaning depends on this file, twin_changes.py and twin_models.py.
"""

import collections
import contextlib
import gc
import random
import sys
import traceback
import warnings
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import mhc_compile
from tests.oracles import twin_models
from tests.oracles.by_hand import randomise
from tests.oracles.random_models import harness
from tests.oracles.twin_changes import CHANGES, MODES, WRAPPER_NAMES, Unsuited

VERDICTS = "equal", "refused", "wrong", "crashed"
DISABLED = "disabled", "half-disabled"  # the second runs its backward after the block has ended
MIXERS = {"random": 24, "fresh": 2, "disabled": 1, "half-disabled": 1}  # with their weights in the draw
TOLERANCE = 5e-4  # of a tensor's largest value, or of 1


@dataclass(frozen=True)
class Parts:
    """The paths of the modules that a call runs."""

    called: list[str]
    blocks: list[str]  # those with mixers in them, apart from the model
    branches: list[str]  # the outermost others beside a site, apart from norms, which may lie on the trunk
    layers: list[str]  # those inside the branches


def parts_of(subject, prepared):
    model, called = subject.build().eval(), {}
    for path, module in list(model.named_modules())[1:]:
        module.register_forward_hook(lambda module, args, output, path=path: called.update({path: module}))
    with torch.no_grad():
        model(*subject.args, **subject.kwargs)

    def within(path, others):
        return any(path.startswith(f"{other}.") or not other for other in others)

    owners = {name.rpartition(".")[0] for name, _ in mhc_compile.named_parameters(prepared)}
    blocks = [path for path in called if any(within(f"{owner}.", [path]) for owner in owners)]
    weighted = [path for path, m in called.items() if list(m.parameters()) and "Norm" not in type(m).__name__]
    others = [path for path in weighted if path not in blocks and within(path, [*blocks, *owners])]
    others = [path for path in others if path not in ("stem", "head")]
    layers = [path for path in others if within(path, others)]
    return Parts(list(called), blocks, [path for path in others if path not in layers], layers)


class Twin:
    """A model, and how it is called. A change sets the attributes."""

    def __init__(self, case, mixers=None):
        """`mixers` is one of MIXERS, or None for the plain model."""
        self.subject, self.mode, self.parts, self.training = case.subject, case.mode, case.parts, case.training
        self.edits = []
        self.model, self.mixers, self.has_mixers = self.rebuilt(), mixers, mixers is not None
        if self.has_mixers:
            mhc_compile.prepare(self.model, self.subject.args, self.subject.kwargs, **case.options)
        if mixers not in (None, "fresh"):
            randomise(self.model)
        self.entry = lambda model: model  # gives the function to call
        self.compiles = None  # the options with which that is compiled
        self.outer = []  # the ways through which it is called, innermost first
        self.feed = lambda run, args, kwargs: case.subject.output(run(*args, **kwargs))
        self.compares_input = self.compares_weights = True  # their gradients
        self.threaded = self.may_warn = self.may_refuse = False

    def edit(self, function):
        self.edits.append(function)
        function(self.model)

    def rebuilt(self):
        """A new plain model with the edits so far."""
        model = self.subject.build().train(self.training)
        for function in self.edits:
            function(model)
        return model

    def disabled(self):
        return mhc_compile.disabled(self.model) if self.has_mixers else contextlib.nullcontext()

    def runner(self):
        function = self.entry(self.model)
        function = torch.compile(function, **self.compiles) if self.compiles else function

        def run(*args, **kwargs):
            with self.disabled() if self.mixers in DISABLED else contextlib.nullcontext():
                return function(*args, **kwargs)

        def through(way, inner):
            return lambda *args, **kwargs: way(inner, *args, **kwargs)

        for way in self.outer:
            run = through(way, run)
        return run

    def observe(self, mode):
        """The output, and in grad mode the gradients under a seeded loss."""
        inputs = self.subject.args, self.subject.kwargs
        tracked = self.subject.name in twin_models.TOYS  # Wav2Vec2 refuses an input that requires a gradient
        inputs = tree_map_only(torch.Tensor, lambda x: x.clone().requires_grad_(tracked), inputs)
        self.model.zero_grad()
        torch.manual_seed(1)
        with MODES[mode]():
            output = self.feed(self.runner(), *inputs)
        results = {"output": output.detach().clone()}
        if mode != "grad":
            return results
        with self.disabled() if self.mixers == "disabled" else contextlib.nullcontext():
            output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(2)))
        leaves = {}
        if self.compares_input:
            leaves |= {f"input {number}": x for number, x in enumerate(tree_leaves(inputs)) if torch.is_tensor(x)}
        if self.compares_weights:
            for name, parameter in self.model.named_parameters():
                leaves[".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)] = parameter
        for name, x in leaves.items():
            results[f"gradient of {name}"] = torch.zeros(x.shape) if x.grad is None else x.grad.clone()
        return results

    def finish(self, mode):
        for module in self.model.modules():
            if isinstance(module, twin_models.Toy):
                module.lean = True
        return self.observe(mode)


def difference(actual, expected):
    """Words for the first result that differs. Either may lack some gradients, such as the mixers'."""
    for name in (name for name in actual if name in expected):
        if actual[name].shape != expected[name].shape:
            return f"{name} has shape {tuple(actual[name].shape)}"
        error = ((actual[name] - expected[name]).abs().max() / expected[name].abs().max().clamp(min=1)).item()
        if not error <= TOLERANCE:
            return f"{name} is off by {error:.1e}"
    return None


class Case:
    """One draw of a model and its changes. The seed fixes one change, so that consecutive seeds cover them all."""

    def __init__(self, seed, attempt):
        draw = random.Random(f"{seed} {attempt}")
        first = list(CHANGES.values())[seed % len(CHANGES)]
        family = draw.choice(list(first.families))
        self.subject = twin_models.subject(family, draw)
        kinds = {family, "zoo"} if family == "language" else {family}
        suited = [change for change in CHANGES.values() if change is not first and kinds & set(change.families)]
        changes = [first, *draw.choices(suited, [change.weight for change in suited], k=draw.choice([0, 1, 1, 2]))]
        draw.shuffle(changes)
        self.changes = [(change, draw.random()) for change in changes]
        self.mode, self.training = draw.choice(["grad", *MODES]), draw.random() < 0.5
        self.mixers = draw.choices(list(MIXERS), MIXERS.values())[0]
        self.options = {"streams": draw.choice([2, 4]), "single_pass": draw.random() < 0.15}
        self.options["recompute"] = draw.choice(["auto", "auto", 2, False])
        self.parts, self.words = None, []
        self.ordinary = all(change.ordinary for change in changes) and self.mixers != "half-disabled"

    def changed(self, twin):
        words = []
        for change, seed in self.changes:
            detail = change.apply(twin, random.Random(seed))
            words.append(f"{change.name}({detail})" if detail else change.name)
        self.words, self.ordinary = words, self.ordinary and not twin.may_refuse
        return twin.finish(self.mode)

    def is_ignored_by(self, plain):
        """Whether the plain model, which gave `plain`, gives the same once it is changed."""
        try:
            results = self.changed(twin := Twin(self))
        except Exception:
            return False
        unclear = twin.threaded and self.mixers in DISABLED  # the block's thread is not inside `disabled`
        return not unclear and results.keys() <= plain.keys() and difference(results, plain) is None

    def __str__(self):
        setting = [self.mode, "train" if self.training else "eval", f"{self.mixers} mixers"]
        setting += ["single-pass"] * self.options["single_pass"]
        return f"{self.subject.name} [{', '.join(setting)}] {' + '.join(self.words) or 'untouched'}"


@dataclass(frozen=True)
class Result:
    verdict: str
    case: Case
    reason: str = ""
    error: Exception | None = None

    @property
    def is_needless(self):
        """Whether ordinary code was refused."""
        return self.verdict == "refused" and self.case.ordinary

    def __str__(self):
        return f"{'needlessly ' * self.is_needless}{self.verdict}: {self.case}: {self.reason}".removesuffix(": ")


def failure(case, error):
    """Dynamo wraps what a backend raises."""
    cause = error
    while cause is not None and not isinstance(cause, mhc_compile.MHCError):
        cause = cause.__cause__ or getattr(cause, "inner_exception", None)
    reason = f"{type(cause or error).__name__}: {' '.join(str(cause or error).split())[:200]}"
    return Result("crashed" if cause is None else "refused", case, reason, error)


def judge(case):
    """Raises Unsuited if the plain model does not ignore the changes."""
    plain = Twin(case).finish("grad")
    try:
        untouched = Twin(case, "random")
    except Exception as error:
        case.ordinary = True
        return failure(case, error)
    case.parts = parts_of(case.subject, untouched.model)
    if not case.is_ignored_by(plain):
        raise Unsuited
    torch.compiler.reset()
    try:
        expected = untouched.finish("grad") if case.mixers == "random" else plain
    except Exception as error:
        case.words, case.mixers, case.ordinary = [], "random", True
        return failure(case, error)
    try:
        twin = Twin(case, case.mixers)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", mhc_compile.MHCWarning)
            actual = case.changed(twin)
    except Exception as error:
        return failure(case, error)
    reason = difference(actual, expected)
    if case.mixers == "random" and len(actual) > 1 and twin.compares_weights and actual.keys() != expected.keys():
        reason = reason or f"only one twin has the {min(actual.keys() ^ expected.keys())}"
    warned = [item.message for item in caught if item.category is mhc_compile.MHCWarning]
    if reason and twin.may_warn and warned:
        return Result("refused", case, f"MHCWarning: {warned[0]}")
    return Result("wrong", case, reason) if reason else Result("equal", case)


def check(seed):
    for attempt in range(100):
        with harness(), warnings.catch_warnings(), contextlib.suppress(Unsuited):
            warnings.simplefilter("ignore")
            return judge(Case(seed, attempt))
    raise AssertionError(f"No plain model ignores {list(CHANGES)[seed % len(CHANGES)]}.")


def main(first, count):
    torch.set_num_threads(1)
    totals, needless = collections.Counter(), 0
    for seed in range(first, first + count):
        gc.collect()
        gc.freeze()  # attaching looks through the heap for optimizers
        result = check(seed)
        totals[result.verdict] += 1
        needless += result.is_needless
        if result.verdict != "equal" or count == 1:
            print(seed, result, flush=True)
    if count == 1 and result.error is not None:
        traceback.print_exception(result.error)
    print(", ".join(f"{totals[verdict]} {verdict}" for verdict in VERDICTS) + f"; {needless} refusals were needless")
    return bool(totals["wrong"] or totals["crashed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
