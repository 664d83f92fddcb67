"""mHC for a third-party model, by brute force and with no code of the package.

A plain copy of the model runs under a mode that repeats each op of the trunk on every stream as it happens.
"""

import collections
import copy

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import mhc_compile
from tests.oracles.by_hand import Chain

MOVES = {"view", "reshape", "transpose", "permute", "contiguous", "flatten", "to", "float", "type_as", "clone"}
MAPS = {"layer_norm", "relu", "mul", "add", "pow", "mean", "rsqrt", "clamp"}
LAYERS = {"linear", "addmm", "conv1d", "conv2d", "multi_head_attention_forward", "matmul"}


class Shadow(TorchFunctionMode):
    """`summands` is how many each site has, and `axis` where its channels lie."""

    def __init__(self, model, summands, axis):
        super().__init__()
        self.summands, self.axis = summands, axis
        self.plain = mhc_compile.remove(copy.deepcopy(model))
        self.owners = {twin: module for twin, module in zip(self.plain.modules(), model.modules(), strict=True)}
        for name, parameter in (*model.named_parameters(remove_duplicate=False), *model.named_buffers()):
            if "mhc" not in name:
                path, _, leaf = name.rpartition(".")
                setattr(self.plain.get_submodule(path), leaf, parameter)
        self.stack = []
        for module in self.plain.modules():
            module.register_forward_pre_hook(lambda module, args: self.stack.append(self.owners[module]))
            module.register_forward_hook(lambda *_: (self.stack.pop(), None)[1])

    def __call__(self, *args, **kwargs):
        self.depth, self.wide, self.sums, self.kept, self.sites = {}, {}, {}, [], collections.Counter()
        with self:
            return self.plain(*args, **kwargs)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__.strip("_")
        inputs = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        depth = max((self.depth.get(id(item), 0) for item in inputs), default=0) + (name in LAYERS)
        wide = [self.wide[id(item)] for item in inputs if id(item) in self.wide]
        owner, after = self.stack[-1] if self.stack else None, None
        kwargs = {key: value for key, value in kwargs.items() if key != "inplace"}
        if name == "add" and hasattr(owner, "mhc0_weight") and len(inputs) == 2 and inputs[0].shape == inputs[1].shape:
            result, after = self.add(owner, inputs)
        elif name == "dropout" and wide:
            mask = func(torch.ones_like(args[0]), *args[1:], **kwargs)
            result, after = args[0] * mask, ([stream * mask for stream in wide[0][0]], wide[0][1])
        else:
            result = func(*args, **kwargs)
            if (wide and name in MAPS) or (name in MOVES and id(args[0]) in self.wide):

                def again(part, index):
                    pick = lambda item: self.wide[id(item)][part][index].contiguous() if id(item) in self.wide else item  # noqa: E731
                    return func(*tree_map_only(torch.Tensor, pick, args), **kwargs)

                gates = (
                    [again(1, index) for index in range(20)]
                    if name in MOVES and wide[0][1][0].shape == args[0].shape
                    else wide[0][1]
                )
                after = [again(0, index) for index in range(4)], gates
        for item in tree_leaves(result):
            if isinstance(item, torch.Tensor):
                self.kept.append(item)
                self.depth[id(item)] = depth
        if after is not None:
            self.wide[id(result)] = after
        return result

    def add(self, owner, inputs):
        terms = [term for item in inputs for term in self.sums.get(id(item), [item])]
        if len(terms) < self.summands:
            self.sums[id(result := inputs[0] + inputs[1])] = terms
            return result, None
        skip, *branches = sorted(terms, key=lambda term: self.depth.get(id(term), 0))
        if id(skip) in self.wide:
            streams, gates = self.wide[id(skip)]
        else:
            chain = Chain(skip, owner, axis=self.axis)
            streams, gates = chain.streams, self.spread(chain)
        chain = Chain.__new__(Chain)
        chain.axis, chain.n = self.axis, 4
        chain.streams = [
            gates[i] * sum(branches) + sum(gates[4 + 4 * j + i] * streams[j] for j in range(4)) for i in range(4)
        ]
        chain.read(owner, f"mhc{self.sites[owner]}")
        self.sites[owner] += 1
        return chain.hidden.contiguous(), (chain.streams, self.spread(chain))

    def spread(self, chain):
        """Each gate in the trunk's shape, so that it can follow any reshape."""
        gates = [*chain.post.unbind(-1), *chain.matrix.flatten(-2).unbind(-1)]
        return [gate.unsqueeze(self.axis).expand_as(chain.streams[0]) for gate in gates]
