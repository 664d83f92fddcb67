"""A trained site runs however its branch is reached, and no call depends on an earlier one."""

import copy
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import mhc_compile
from mhc_compile import MHCError
from tests.models import WIDTH, Block, Branch, Net, assert_by_hand, break_graph, compiled, inputs, mixed
from tests.oracles.by_hand import Chain, assert_same, chains, outcome, randomise

X = inputs()
RUNS = {"eager": lambda net: net, "compiled": compiled}


def net_of(block, depth=3):
    net = Net(depth)
    net.blocks = nn.ModuleList(block() for _ in range(depth))
    return net


class Flat(Net):
    """The parent holds the adds."""

    def __init__(self, depth=4):
        super().__init__()
        self.blocks, self.skipped = nn.ModuleList(Branch(WIDTH) for _ in range(depth)), None

    def forward(self, x):
        h = self.embed(x)
        for branch in self.blocks:
            h = h if branch is self.skipped else h + branch(h)
        return self.head(h)


@pytest.mark.parametrize("way", RUNS)
def test_another_method_of_the_branch(way):
    class Stepping(Branch):
        def step(self, x):
            return self.down(self.up(self.norm(x)).tanh())

    class Decoding(Block):
        def __init__(self):
            super().__init__()
            self.attn, self.decodes = Stepping(WIDTH), False

        def forward(self, x):
            x = x + (self.attn.step(x) if self.decodes else self.attn(x))
            return x + self.mlp(x)

    net = mixed(net_of(Decoding))
    for block in net.blocks:
        block.decodes = True
    assert_by_hand(net, RUNS[way](net))


def test_a_token_does_not_depend_on_the_experts_that_its_batch_uses():
    class Routed(Block):
        def __init__(self):
            super().__init__()
            self.mlp, self.router = nn.ModuleList(Branch(WIDTH) for _ in range(3)), nn.Linear(WIDTH, 3)

        def forward(self, x):
            x = x + self.attn(x)
            tokens = x.flatten(0, 1)
            gathered, (share, chosen) = torch.zeros_like(tokens), self.router(tokens).softmax(-1).max(-1)
            for index in chosen.unique().tolist():
                rows = (chosen == index).nonzero()[:, 0]
                gathered.index_add_(0, rows, self.mlp[index](tokens[rows]) * share[rows, None])
            return x + gathered.view_as(x)

    net = mixed(net_of(Routed))
    assert chains(net) == (6,)
    assert_same(torch.cat([net(X[:1, at : at + 1]) for at in range(X.shape[1])], 1), net(X)[:1])


def test_a_branch_assembled_by_assignment_is_a_site():
    class Chosen(Block):
        def forward(self, x):
            x, y = x + self.attn(x), torch.zeros_like(x)
            y[x[..., 0] > 0] = self.mlp(x[x[..., 0] > 0])
            return x + y

    assert chains(mixed(net_of(Chosen))) == (6,)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript compiler")
def test_a_scripted_module_in_the_place_of_a_branch():
    net = mixed()
    old = net.blocks[1].mlp
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        net.blocks[1].mlp = torch.jit.script(nn.Sequential(old.norm, old.up, nn.Tanh(), old.down))
    assert_by_hand(net, net)


def test_a_branch_in_another_thread():
    class Threaded(Block):
        pool = None

        def forward(self, x):
            x = x + (self.pool.submit(self.attn, x).result() if self.pool else self.attn(x))
            return x + self.mlp(x)

    net = mixed(net_of(Threaded))
    with ThreadPoolExecutor(1) as Threaded.pool:
        assert_by_hand(net, net)


def test_a_shared_block_from_another_method_of_the_model():
    class Looped(Net):
        def encode(self, x):
            h = start = self.embed(x)
            for _ in range(3):
                h = self.blocks[0](h + start)
            return h

        def forward(self, x):
            return self.head(self.encode(x))

    net = mixed(Looped(1))
    assert chains(net) == (6,)
    assert_same(net.head(net.encode(X)), net(X))


def test_a_parent_that_spells_its_blocks_adds_is_refused():
    class Respelling(Net):
        def decode(self, x):
            h = self.embed(x)
            for block in self.blocks:
                h = h + block.attn(h)
                h = h + block.mlp(h)
            return self.head(h)

    with pytest.raises(MHCError, match="around a branch of Block, whose mHC site it would skip"):
        mixed(Respelling()).decode(X)


def test_a_forward_replaced_on_the_instance_is_refused():
    net = mixed(Flat())
    net.forward = types.MethodType(lambda self, x: self.head(self.embed(x) + self.blocks[0](self.embed(x))), net)
    with pytest.raises(MHCError, match="replaced on the instance"):
        net(X)


class InThread(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.inner, x).result()


def test_a_replaced_forward_whose_branches_run_in_threads_must_call_the_old_one():
    net = mixed(Flat())
    expected, old = net(X), net.forward
    net.blocks = nn.ModuleList(map(InThread, net.blocks))
    net.forward = lambda x: old(x)
    assert_same(net(X), expected)
    net = mixed(Flat())
    net.blocks = nn.ModuleList(map(InThread, net.blocks))
    net.forward = types.MethodType(Flat.forward, net)
    with pytest.raises(MHCError, match="replaced on the instance"):
        net(X)


def test_another_method_may_drop_the_first_block_only_if_it_makes_the_trunk():
    class Staged(Net):
        dropped = 0

        def run_blocks(self, h):
            for block in self.blocks[self.dropped :]:
                h = block(h)
            return h

        def encode(self, x):
            return self.run_blocks(self.embed(x))

        def forward(self, x):
            return self.head(self.encode(x))

    net = mixed(Staged())
    net.dropped = 1
    assert_same(net.head(net.encode(X)), net(X))
    with pytest.raises(MHCError, match="no streams reach it"):
        net.run_blocks(net.embed(X))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_branches_wrapped_after_a_call(mode):
    net = mixed().eval()
    with mode():
        expected = net(X)
        apply_activation_checkpointing(net, check_fn=lambda module: isinstance(module, Branch))
        assert_same(net(X), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_branch_that_starts_with_an_in_place_relu(mode):
    class Rectified(nn.Module):
        def __init__(self):
            super().__init__()
            self.f = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH))

        def forward(self, x):
            return x + self.f(x)

    net = mixed(net_of(Rectified))
    with mode():
        chain = Chain(net.embed(X).relu(), net.blocks[0])
        for index, block in enumerate(net.blocks):
            chain.site(block.f[1](chain.apply(torch.relu) if index else chain.hidden), block, "mhc0")
        assert_same(torch.stack([net(X), net(X)]), torch.stack([net.head(chain.hidden)] * 2))


def test_a_branch_that_edits_its_normed_input_in_training():
    class Jittered(Branch):
        def forward(self, x):
            return super().forward(x.mul_(1.1) if self.training else x)

    class Normed(Block):
        def __init__(self):
            super().__init__()
            self.norm, self.mlp = nn.LayerNorm(WIDTH), Jittered(WIDTH)

        def forward(self, x):
            return x + self.mlp(self.norm(x))

    net = mixed(net_of(Normed))
    chain = Chain(net.embed(X), net.blocks[0])
    for block in net.blocks:
        chain.site(block.mlp(block.norm(chain.hidden)), block, "mhc0")
    assert_same(net(X), net.head(chain.hidden))


class WrittenOutNorm(nn.LayerNorm):
    def forward(self, x):
        return self.weight * x * x.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()


@pytest.mark.parametrize("way", RUNS)
def test_written_out_norms_go_unrecorded_unless_they_lie_on_the_trunk(way):
    class Sandwich(Block):
        def __init__(self):
            super().__init__()
            self.before, self.after, self.last = (WrittenOutNorm(WIDTH) for _ in range(3))

        def forward(self, x):
            x = self.last(x + self.after(self.attn(self.before(x))))
            return x + self.mlp(self.last(x))

    def by_hand():
        chain = Chain(net.embed(X), net.blocks[0])
        for block in net.blocks:
            chain.site(block.after(block.attn(block.before(chain.hidden))), block, "mhc0")
            chain.site(block.mlp(block.last(chain.apply(block.last))), block, "mhc1")
        return net.head(chain.hidden)

    net = mixed(net_of(Sandwich, 2))
    assert [slot.norms for slot in net.blocks[1].mhc_plan.slots] == [("after", "before"), ()]
    assert_same(outcome(net, lambda: RUNS[way](net)(X)), outcome(net, by_hand))


@pytest.mark.parametrize("called_before", [False, True])
def test_a_branch_that_skips_its_layers_keeps_its_site(called_before):
    class Switched(Branch):
        off = False

        def forward(self, x):
            return torch.zeros_like(x) if self.off else super().forward(x)

    net = Net()
    net.blocks[1].mlp = Switched(WIDTH)
    with torch.no_grad():
        net = mixed(net).eval()
        net(X) if called_before else None
    net.blocks[1].mlp.off = True
    assert_by_hand(net, net)


@pytest.mark.parametrize("way", RUNS)
def test_twin_calls_of_an_encoder_share_its_mixers(way):
    class Siamese(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = Net(2)

        def forward(self, x):
            return torch.stack([self.encoder(x), self.encoder(x.flip(0)).flip(0)])

    net = mixed(Siamese())
    assert chains(net) == (4,)
    assert_same(RUNS[way](net)(X), torch.stack([net.encoder(X)] * 2))


def test_a_break_inside_an_activation_on_the_trunk():
    net = mixed(Net(2, between=lambda h: h * break_graph(h.sigmoid())))
    assert_same(outcome(net, lambda: compiled(net)(X)), outcome(net, lambda: net(X)))


def test_mixers_follow_their_layer_through_a_deletion_and_a_checkpoint(tmp_path):
    net = mixed(Flat())
    shorter = copy.deepcopy(net)
    net.skipped = net.blocks[1]
    del shorter.blocks[1]
    assert_same(shorter(X), net(X))
    mhc_compile.save(shorter, tmp_path / "model.safetensors")
    assert_same(mhc_compile.load(Flat(3), tmp_path / "model.safetensors")(X), net(X))


@pytest.mark.parametrize("way", RUNS)
def test_a_trunk_that_starts_from_a_parameter(way):
    class Latents(Net):
        def __init__(self):
            super().__init__(2)
            self.latents = nn.Parameter(torch.randn(7, WIDTH))

        def forward(self, x):
            h = self.latents.expand(len(x), -1, -1)
            for block in self.blocks:
                h = block(h)
            return self.head(h) * x[..., :3]

    def by_hand():
        chain = Chain(net.latents.expand(len(X), -1, -1), net.blocks[0])
        for block in net.blocks:
            chain.site(block.attn(chain.hidden), block, "mhc0")
            chain.site(block.mlp(chain.hidden), block, "mhc1")
        return net.head(chain.hidden) * X[..., :3]

    net = mixed(Latents())
    assert_same(outcome(net, lambda: RUNS[way](net)(X)), outcome(net, by_hand))


def test_a_parameter_as_the_input():
    blocks, h = nn.Sequential(Block(), Block()), torch.randn(2, WIDTH)
    randomise(mhc_compile.prepare(blocks, (h,)))
    assert_same(blocks(nn.Parameter(h)), blocks(h))


def test_a_computed_weight_does_not_make_a_branchs_other_result_its_site():
    class Scored(Branch):
        def forward(self, x):
            return super().forward(x), self.up(x).mean((1, 2))

    class Summing(Flat):
        def forward(self, x):
            h, loss = self.embed(x), x.mean((1, 2))
            for branch in self.blocks:
                y, score = branch(h.relu_())
                loss = loss + score
                h = h + y
            return self.head(h) * loss[:, None, None]

    plain = Summing()
    plain.blocks = nn.ModuleList(Scored(WIDTH) for _ in range(2))
    for branch in plain.blocks:
        nn.utils.parametrizations.weight_norm(branch.up)
    expected = plain(X)
    net = mhc_compile.prepare(plain, (X,))
    assert [slot.waits for slot in net.mhc_plan.slots] == [0, 0]
    assert_same(net(X), expected)
