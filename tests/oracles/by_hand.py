"""mHC written out by hand, sharing no code with the package, and the checks that compare a model with it."""

import math

import torch

import mhc_compile


class Chain:
    """Streams that a hand-written model threads through its sites. A mixer is given as (module, name)."""

    single_pass = False

    def __init__(self, hidden, module, name="mhc_open", axis=-1, single_pass=False):
        self.axis, self.n = axis, math.isqrt(len(getattr(module, f"{name}_bias")) + 1) - 1  # it has n * (n + 2) values
        self.streams, self.single_pass, self.pre = [hidden] * self.n, single_pass, None
        self.read(module, name)
        self.hidden = hidden  # the first branch sees the trunk as it is

    def read(self, module, name):
        weight, bias, scale = (getattr(module, f"{name}_{part}", None) for part in ("weight", "bias", "scale"))
        n, flat = self.n, torch.cat([stream.movedim(self.axis, -1) for stream in self.streams], -1)
        if weight is None:  # static
            weight, scale = torch.zeros(len(bias), flat.shape[-1]), torch.zeros(3)
        z = flat @ weight.T / (flat.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()
        pre = torch.sigmoid(scale[0] * z[..., :n] + bias[:n]) + 1e-6
        self.post = 2 * torch.sigmoid(scale[1] * z[..., n : 2 * n] + bias[n : 2 * n])
        matrix = (scale[2] * z[..., 2 * n :] + bias[2 * n :]).unflatten(-1, (n, n)).softmax(-1) + 1e-6
        for dim in [-2] + [-1, -2] * 19:
            matrix = matrix / (matrix.sum(dim, keepdim=True) + 1e-6)
        self.matrix = matrix
        if self.single_pass:
            pre, self.pre = pre if self.pre is None else self.pre, pre
        self.hidden = sum(pre[..., i].unsqueeze(self.axis) * self.streams[i] for i in range(n))

    def site(self, output, module, name):
        self.streams = [
            self.post[..., i].unsqueeze(self.axis) * output
            + sum(self.matrix[..., j, i].unsqueeze(self.axis) * self.streams[j] for j in range(self.n))
            for i in range(self.n)
        ]
        self.read(module, name)
        return self.hidden

    def apply(self, op):
        """An op on the trunk."""
        self.hidden, self.streams = op(self.hidden), [op(stream) for stream in self.streams]
        return self.hidden


def randomise(model, seed=1):
    """Fresh mixers hide every mixing bug."""
    generator, count = torch.Generator().manual_seed(seed), 0
    with torch.no_grad():
        for name, parameter in mhc_compile.named_parameters(model):
            std = parameter.shape[-1] ** -0.5 if name.endswith("weight") else 0.7
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * std)
            count += 1
    assert count
    return model


def outcome(model, run):
    """The output of `run()`, and the gradient of every trainable parameter under a seeded loss."""
    model.zero_grad(set_to_none=True)
    output = run()
    (output * torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output)).sum().backward()
    gradients = {
        name.replace("_orig_mod.", ""): torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    model.zero_grad(set_to_none=True)
    return {"output": output.detach(), **gradients}


def assert_same(actual, expected, tolerance=1e-4):
    """Each tensor's largest error is within `tolerance` of its largest value, or of 1."""
    if isinstance(actual, torch.Tensor):
        actual, expected = {"output": actual}, {"output": expected}
    elif isinstance(actual, list):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        torch.testing.assert_close(
            actual[name],
            value,
            rtol=0,
            atol=tolerance * max(1.0, value.abs().max().item()),
            msg=lambda m, n=name: f"{n}: {m}",
        )


def chains(model):
    """The lengths of the model's chains, from its plan."""
    slots = [slot for module in model.modules() if "mhc_plan" in vars(module) for slot in module.mhc_plan.slots]
    return tuple(sum(slot.chain == chain for slot in slots) for chain in sorted({slot.chain for slot in slots}))


def stored_plan(model):
    state = model.state_dict()
    return {
        key.replace("_orig_mod.", ""): value.tolist()
        for key, value in state.items()
        if key.endswith(("mhc_plan", "mhc_format"))
    }
