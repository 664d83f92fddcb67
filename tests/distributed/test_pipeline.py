"""Pipeline stages hand on the streams, and train the model that one process trains."""

import copy
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleDualPipeV

import mhc_compile
from mhc_compile import MHCError
from mhc_compile.distributed.stages import Stage
from tests.distributed.common import assert_same_training, batch, compile_blocks, one_process, prepared, train
from tests.distributed.old_torch import SUMS_OUTPUT_GRADIENTS, no_sends_to_self
from tests.models import WIDTH, Block, Branch, by_hand, compiled, mixed
from tests.oracles.by_hand import assert_same, outcome, randomise

MICROBATCHES = 4


def cut(net, *ends):
    """Parts that share the net's modules. ``ends`` count the embedding, the blocks and the head."""
    layers = [net.embed, *net.blocks, net.head]
    return [nn.Sequential(*layers[start:end]) for start, end in zip((0, *ends), (*ends, None), strict=True)]


def prune(net, *ends):
    """Parts that are each the net itself, less the layers of the others."""
    parts = []
    for layers in cut(net, *ends):
        parts.append(part := copy.deepcopy(net, {id(layer): layer for layer in layers}))
        part.blocks = nn.ModuleList(layer for layer in layers if isinstance(layer, Block))
        part.embed, part.head = (item if item in list(layers) else nn.Identity() for item in (part.embed, part.head))
        part.compile(backend="mhc")
    return parts


def assert_trains(net, expected, kind, stages, **keywords):
    own = [PipelineStage(stage, stage.index, 2 * len(stages), torch.device("cpu"), **keywords) for stage in stages]
    schedule = kind(own if len(own) > 1 else own[0], MICROBATCHES, loss_fn=nn.functional.mse_loss)
    first, last = (any(stage.is_first for stage in own), any(stage.is_last for stage in own))

    def backward():
        losses, total = [], torch.zeros(())
        schedule.step(*[batch()] * first, **{"target": torch.ones(4, 6, 3), "losses": losses} if last else {})
        total += sum(loss.detach() for loss in losses) / MICROBATCHES
        distributed.all_reduce(total)
        return total

    held = {id(parameter) for stage in stages for parameter in stage.parameters()}
    names = ["loss 0", "loss 1", *(name for name, parameter in net.named_parameters() if id(parameter) in held)]
    actual = train(net, backward)
    assert_same_training(*({name: side[name] for name in names} for side in (actual, expected)))


def one_forward_one_backward(split, checkpointed, single_pass):
    net = prepared(single_pass=single_pass)
    expected, net.reentrant = (
        one_process(net, partial(by_hand, single_pass=single_pass)),
        False if checkpointed else None,
    )
    assert_trains(net, expected, Schedule1F1B, [Stage(split(net, 2), distributed.get_rank())])


@pytest.mark.parametrize("single_pass", [False, True])
@pytest.mark.parametrize(("split", "checkpointed"), [(cut, False), (prune, True)])
def test_1f1b(on_two_ranks, split, checkpointed, single_pass):
    on_two_ranks(one_forward_one_backward, split, checkpointed, single_pass)


def dual_pipe(compiling, split):
    net, rank = prepared(4), distributed.get_rank()
    expected, parts = one_process(net), cut(net, 2, 3, 4)
    if compiling:
        compile_blocks(net)
    stages = [Stage(parts, rank), Stage(parts, 3 - rank)]
    with torch._functorch.config.patch(donated_buffer=not split), no_sends_to_self():
        assert_trains(net, expected, ScheduleDualPipeV, stages, dw_builder=None if split else lambda: lambda: None)


SPLITS = pytest.mark.skipif(SUMS_OUTPUT_GRADIENTS, reason="this torch cannot split a node that has several outputs")


@pytest.mark.parametrize(
    ("compiling", "split"),
    [
        pytest.param(True, False, marks=pytest.mark.inductor, id="whole_backward"),
        pytest.param(True, True, marks=[SPLITS, pytest.mark.inductor], id="split_backward"),
        pytest.param(False, True, marks=SPLITS, id="split_backward_eager"),
    ],
)
def test_dual_pipe_v(on_two_ranks, compiling, split):
    on_two_ranks(dual_pipe, compiling, split)


def sharded_stages():
    net, rank = prepared(), distributed.get_rank()
    alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))["data"]
    expected, stage = one_process(net), Stage(cut(net, 2), rank)
    for module in (net.blocks[rank], stage):
        fully_shard(module, mesh=alone)
    assert_trains(net, expected, Schedule1F1B, [stage])

    first, second = stages_of(cut(prepared(), 2))
    fully_shard(second, mesh=alone, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with pytest.raises(MHCError, match="cast_forward_inputs=False"):
        second(*first(batch()))


def test_stages_under_fsdp(on_two_ranks):
    on_two_ranks(sharded_stages)


def stages_of(parts):
    return [Stage(parts, index) for index in range(len(parts))]


def over_the_wire(stages, *message):
    """Copies, as between processes, so that only what a stage returns reaches the next."""
    for stage in stages:
        message = stage(*message)
        message = [item.clone() for item in (message if isinstance(message, tuple) else [message])]
    return message[0]


def test_stages_without_sites_and_compiled_wrappers():
    net = prepared()
    embed, first, second, head = cut(net, 1, 2, 3)
    stages = stages_of([embed, first, nn.Identity(), second, head])
    stages[1], stages[3] = compiled(stages[1]), compiled(stages[3])
    assert_same(outcome(net, lambda: over_the_wire(stages, batch())), outcome(net, lambda: by_hand(net, batch())))
    message = stages[1](stages[0](batch()))
    assert [tuple(item.shape) for item in message] == [(4, 6, WIDTH), (4, 6, 4, WIDTH), (4, 6, 20)]
    assert isinstance(stages[3](*message), torch.Tensor)


class Pair(nn.Module):
    """Two chains side by side, with a norm on one's trunk."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.norm = Branch(WIDTH), Branch(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, a, b):
        return self.norm(a + self.left(a)), b + self.right(b)


class Pairs(nn.ModuleList):
    def forward(self, a, b):
        for pair in self:
            a, b = pair(a, b)
        return a * b


def test_two_chains_and_a_norm_cross_a_cut():
    model, (a, b) = Pairs([Pair(), Pair()]), (torch.randn(3, WIDTH), torch.randn(3, WIDTH))
    randomise(mhc_compile.prepare(model, (a, b)))
    stages = stages_of([model[0], Pairs([model[1]])])
    assert_same(outcome(model, lambda: over_the_wire(stages, a, b)), outcome(model, lambda: model(a, b)))


def test_a_stage_that_gets_no_streams_is_an_error():
    parts = cut(prepared(), 2)
    first, second = stages_of(parts)
    hidden, streams, gates = (item.detach().clone() for item in first(batch()))
    for message in [(hidden,), (hidden, gates, streams)]:
        with pytest.raises(MHCError, match="no streams reach it"):
            second(*message)
    for unwrapped in (parts[1], prune(prepared(), 2)[1]):
        with pytest.raises(MHCError, match="no streams reach it"):
            unwrapped(hidden)


class Loop(nn.ModuleList):
    def forward(self, x):
        for branch in self:
            x = x + branch(x)
        return x


def refuses_a_cut_loop():
    model, x = Loop([Branch(WIDTH), Branch(WIDTH)]), torch.randn(3, WIDTH)
    mhc_compile.prepare(model, (x,))
    del model[1 - distributed.get_rank()]
    with pytest.raises(MHCError, match="must lie in one pipeline stage"):
        model(x)


def test_a_module_that_holds_the_adds_cannot_be_cut(on_two_ranks):
    on_two_ranks(refuses_a_cut_loop)


def test_a_stage_that_loses_its_streams_is_an_error():
    parts = cut(prepared(), 2)
    parts[0].append(nn.Linear(WIDTH, WIDTH))
    with pytest.raises(MHCError, match="not that chain's hidden state"):
        Stage(parts, 0)(batch())


def test_parts_that_are_not_one_model_in_order_are_refused():
    net = prepared()
    shared = mhc_compile.remove(prepared())
    shared.blocks[1] = shared.blocks[0]
    for parts in (cut(net, 2)[::-1], [net, prepared()], cut(mixed(shared), 2)):
        with pytest.raises(MHCError, match="cut it in order"):
            Stage(parts, 0)
    for parts, index in [(net, 0), (cut(net, 2), 2), ([print], 0)]:
        with pytest.raises(MHCError, match="list of all"):
            Stage(parts, index)
