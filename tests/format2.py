"""The models of tests/fixtures/format2, and the pickled models of both formats. They must never change.

Commit e058c61 wrote format 2, and commit 9bbd8a1 the pickles of format 1:
PYTHONPATH=<its checkout>:. python -P -c "from tests import format2; format2.store(FORMAT)"

The pickles name this module, so it keeps its name. It imports mhc_compile late, so that a pickle has to do that itself.
"""

import contextlib
import io
import tempfile
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

FIXTURES = Path(__file__).parent / "fixtures"
FOLDER = FIXTURES / "format2"
WIDTH = 8


def branch():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


class Serial(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.m = branch(), branch()

    def forward(self, x):
        x = x + self.a(x)
        return x + self.m(x)


class Parallel(Serial):
    def __init__(self, spelling):
        super().__init__()
        self.spelling = spelling

    def forward(self, x):
        if self.spelling == "skip_last":
            return self.a(x) + self.m(x) + x
        if self.spelling == "lazy":
            return (x + self.a(x)) + self.m(x)
        a, m = self.a(x), self.m(x)
        if self.spelling == "in_place":
            m += a
            return x + m
        return sum([x, a, m]) if self.spelling == "sum" else (x + a) + m


class Nested(Serial):
    """One residual inside the other's branch."""

    def forward(self, x):
        y = self.a(x)
        return x + (y + self.m(y)).tanh()


class NestedChain(Serial):
    def __init__(self):
        super().__init__()
        self.inner = Serial()

    def forward(self, x):
        x = x + self.inner(self.a(x)).tanh()
        return x + self.m(x)


class PostNorm(Serial):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x):
        x = self.first(x + self.a(x))
        return self.second(x + self.m(x))


class InPlaceRelu(nn.Module):
    """The branch changes the skip too."""

    def __init__(self):
        super().__init__()
        self.f = nn.Sequential(nn.ReLU(True), nn.Linear(WIDTH, WIDTH), nn.ReLU(True), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return x + self.f(x)


class Norming(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.f = nn.LayerNorm(WIDTH), branch()

    def forward(self, x):
        x = self.norm(x)
        return self.f(x), x


class NormedSkip(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.m = Norming(), Norming()

    def forward(self, x):
        y, x = self.a(x)
        y, x = self.m(x + y)
        return x + y


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(WIDTH, WIDTH) / 3) for _ in range(2))

    def forward(self, x):
        x = x + F.linear(x.tanh(), self.first)
        return x + (x @ self.second).tanh()


class NamedRoutes(Serial):
    """Short inputs take the route that prepare did not."""

    def __init__(self):
        super().__init__()
        self.other = branch()

    def forward(self, x):
        if x.shape[1] > 3:  # noqa: SIM108  (an add for each route)
            x = x + self.a(x)
        else:
            x = x + self.other(x)
        return x + self.m(x)


class ListedRoutes(nn.Module):
    def __init__(self):
        super().__init__()
        self.routes, self.m = nn.ModuleList([branch(), branch()]), branch()

    def forward(self, x):
        x = x + self.routes[0 if x.shape[1] > 3 else 1](x)
        return x + self.m(x)


class InMethods(Serial):
    def attend(self, x):
        return x + self.a(x)

    def decode(self, x):
        """The same sites, spelled again."""
        x = x + self.a(x)
        return x + self.m(x)

    def forward(self, x):
        x = self.attend(x)
        return x + self.m(x)


class Conv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(2, WIDTH)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return y.relu_()


class Net(nn.Module):
    def __init__(self, block=Serial, depth=2):
        super().__init__()
        self.stem, self.head = nn.Linear(5, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        h = self.stem(x)
        for block in self.blocks:
            h = block(h)
        return self.head(h)


class Blends(Net):
    def __init__(self):
        super().__init__(depth=3)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        start = self.stem(x)
        h = self.gain[0] * self.blocks[0](start) + 0.3 * start
        h = self.gain * self.blocks[1](h) + start
        return self.head(self.blocks[2](h))


class UNet(Net):
    def forward(self, x):
        first = self.blocks[0](self.stem(x))
        second = self.blocks[1](first)
        h = self.blocks[2](second) + 0.5 * second
        return self.head(self.blocks[3](h + first))


class Heads(Net):
    def __init__(self, heads):
        super().__init__(depth=max(heads) + 1)
        self.heads = heads

    def forward(self, x):
        h = self.blocks[0](self.stem(x))
        return torch.stack([self.head(self.blocks[index](h)) for index in self.heads])


class Siamese(nn.Module):
    """Format 2 gives each call its own mixers."""

    def __init__(self):
        super().__init__()
        self.encoder = Net(depth=1)

    def forward(self, x):
        return torch.stack([self.encoder(x), self.encoder(x.flip(1))])


class Flat(Net):
    def forward(self, x):
        h = self.stem(x)
        for block in self.blocks:
            h = h + block(h)
        return self.head(h)


class Wired(Net):
    def __init__(self):
        from mhc_compile import HyperConnection

        super().__init__(branch)
        self.mixers = nn.ModuleList(HyperConnection(WIDTH, place, streams=2) for place in range(3))
        for parameter in self.mixers.parameters():
            parameter.data.normal_(0, 0.5)

    def forward(self, x):
        streams, h, gates = self.mixers[0](self.mixers[0].widen(self.stem(x)))
        for place, block in enumerate(self.blocks, 1):
            streams, h, gates = self.mixers[place](streams, block(h), gates)
        return self.head(h)


def stack(*blocks):
    return nn.Sequential(nn.Linear(5, WIDTH), *blocks, nn.Linear(WIDTH, 3))


def parallel(spelling):
    return lambda: stack(Parallel(spelling), Parallel(spelling))


def conv_net():
    return nn.Sequential(nn.Conv2d(3, WIDTH, 1), Conv(), Conv(), nn.Conv2d(WIDTH, 3, 1))


def encoder():
    return stack(*(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0.0, batch_first=True) for _ in range(2)))


TOKENS, PIXELS, ROUTES = [(2, 4, 5)], [(2, 3, 4, 5)], [(2, 4, 5), (2, 3, 5)]
SPELLINGS = "skip_last", "skip_first", "lazy", "in_place", "sum"
TOYS = {  # name: the model, its inputs' shapes, the options. Prepare saw the first input.
    "serial": (Net, TOKENS, {"streams": 4}),
    "single_pass": (Net, TOKENS, {"streams": 3, "single_pass": True}),
    "blends": (Blends, TOKENS, {}),
    "unet": (lambda: UNet(depth=4), TOKENS, {}),
    "heads": (lambda: Heads((1, 2)), TOKENS, {}),
    "shared_head": (lambda: Heads((1, 1)), TOKENS, {}),
    "shared": (lambda: stack(*[Serial()] * 3), TOKENS, {}),
    "siamese": (Siamese, TOKENS, {}),
    **{f"parallel_{spelling}": (parallel(spelling), TOKENS, {}) for spelling in SPELLINGS},
    "nested": (lambda: Net(Nested), TOKENS, {}),
    "nested_chain": (lambda: Net(NestedChain), TOKENS, {}),
    "post_norm": (lambda: Net(PostNorm), TOKENS, {}),
    "conv": (conv_net, PIXELS, {}),
    "in_place_relu": (lambda: Net(InPlaceRelu, 3), TOKENS, {}),
    "normed_skip": (lambda: Net(NormedSkip), TOKENS, {}),
    "functional": (lambda: Net(Functional), TOKENS, {}),
    "excluded": (lambda: Flat(branch, 5), TOKENS, {"exclude": "blocks.2"}),
    "named_routes": (lambda: Net(NamedRoutes), ROUTES, {}),
    "listed_routes": (lambda: Net(ListedRoutes), ROUTES, {}),
}
PRETRAINED = "gpt2", "adapter"
PICKLES = {1: ("prepared", "called", "compiled", "encoder", "methods")}
PICKLES[2] = (*PICKLES[1], "from_format1", "wired")
PICKLED_BY = "2.14"  # the release of torch
ARCHIVE = FOLDER / "toys.zip"  # a plan takes 32 bytes for each of its own, so the files shrink to a quarter


def toy(name):
    import mhc_compile

    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(ARCHIVE) as archive:
        return mhc_compile.load(TOYS[name][0](), archive.extract(f"{name}.safetensors", folder)).eval()


def gpt2():
    import transformers

    return transformers.GPT2LMHeadModel.from_pretrained(FOLDER / "gpt2")


def llama():
    import transformers

    return transformers.LlamaForCausalLM.from_pretrained(FIXTURES / "format1" / "llama")


def adapted():
    import peft

    return peft.PeftModel.from_pretrained(llama(), FOLDER / "adapter")


def pickle_path(version, name):
    return FIXTURES / f"format{version}" / "pickles" / f"{name}.pt"


def output(name, run, x):
    return run(inputs_embeds=x, use_cache=False)[0] if name in PRETRAINED else run(x)


def outcome(name, run, x):
    """The output, and a gradient at the input."""
    y = output(name, run, x := x.clone().requires_grad_())
    weights = torch.linspace(-1, 2, y.numel()).view_as(y)
    return {"output": y.detach(), "gradient": torch.autograd.grad((y * weights).sum(), x)[0]}


def stored(name, version=None):
    """Each stored input with its outcome: of a checkpoint, or with a format's number of a pickle."""
    folder = FOLDER if version is None else pickle_path(version, name).parent
    results = safetensors.torch.load_file(folder / "results.safetensors")
    stems = [key.removesuffix("input") for key in results if key.startswith(f"{name}.") and key.endswith("input")]
    assert stems
    return [(results[f"{stem}input"], {key: results[stem + key] for key in ("output", "gradient")}) for stem in stems]


def randomised(model):
    import mhc_compile

    for _, parameter in mhc_compile.named_parameters(model):
        parameter.data.normal_(0, 0.5)
    return model


def trained(model, args, kwargs=None, **options):
    import mhc_compile

    return randomised(mhc_compile.prepare(model.eval(), args, kwargs, **{"streams": 2, **options}))


def record(results, name, model, inputs):
    for number, x in enumerate(inputs):
        for key, value in {"input": x, **outcome(name, model, x)}.items():
            results[f"{name}.{number}.{key}"] = value.clone().contiguous()


def store_checkpoints():
    import peft
    import transformers

    import mhc_compile

    results = {}
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, (build, shapes, options) in TOYS.items():
            inputs, path = [torch.randn(shape) for shape in shapes], Path(folder, f"{name}.safetensors")
            mhc_compile.save(model := trained(build(), (inputs[0],), **options), path)
            archive.write(path, path.name)
            record(results, name, model, inputs)

    example = {"inputs_embeds": (x := torch.randn(2, 4, WIDTH)), "use_cache": False}
    sizes = {"vocab_size": 8, "n_embd": WIDTH, "n_positions": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2)
    (model := trained(transformers.GPT2LMHeadModel(config), (), example)).save_pretrained(FOLDER / "gpt2")
    record(results, "gpt2", model, [x])

    base = llama()
    base.name_or_path = base.config.name_or_path = ""  # or the adapter's config holds the path
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    (model := trained(peft.get_peft_model(base, lora), (), example)).save_pretrained(FOLDER / "adapter")
    (FOLDER / "adapter" / "README.md").unlink()
    record(results, "adapter", model, [x])
    safetensors.torch.save_file(results, FOLDER / "results.safetensors")


def to_pickle(name, x):
    import mhc_compile

    if name == "wired":
        return Wired()
    if name == "from_format1":
        model = mhc_compile.load(parallel("lazy")(), FIXTURES / "format1" / "lazy_parallel.safetensors")
    elif name in ("compiled", "optimized"):
        outcome(name, run := torch.compile(model := Net().eval(), backend="mhc", options={"streams": 2}), x)
        outcome(name, run, x)
        return randomised(model if name == "compiled" else run)
    else:
        model = trained({"encoder": encoder, "methods": lambda: Net(InMethods)}.get(name, Net)(), (x,))
    if name != "prepared":
        outcome(name, model.train(), x)
        for mode in (torch.no_grad, torch.no_grad, torch.inference_mode):
            with mode():
                model.eval()(x)
    return model


def store_adapters():
    """Pickles of PEFT models: one that never switched, one whose mixers all wait, and one with two sets."""
    import peft

    def lora():
        return peft.LoraConfig(r=2, target_modules=r".*a\.0", init_lora_weights=False)

    torch.manual_seed(0)
    x, models, outputs = torch.randn(TOKENS[0]), {}, {}
    for name in ("unswitched", "parked", "two_sets"):
        model = trained(peft.get_peft_model(Net(), lora()), (x,))
        if name != "unswitched":
            model.add_adapter("second", lora())
            model.set_adapter("second")
        if name == "two_sets":
            trained(model, (x,), streams=3)
        torch.save(model, file := io.BytesIO())
        models[name], outputs[name] = file.getvalue(), switched(model, x)
    torch.save({"peft": peft.__version__, "x": x, "models": models, "outputs": outputs}, FOLDER / "pickles/adapters.pt")


@torch.no_grad()
def switched(model, x):
    """The outputs as it is, and with each adapter on and off."""
    outputs = [model(x)]
    for name in model.peft_config:
        model.set_adapter(name)
        with model.disable_adapter():
            outputs.append(model(x))
        outputs.append(model(x))
    return torch.stack(outputs)


def store(version):
    import mhc_compile

    torch.manual_seed(0)
    (folder := pickle_path(version, "").parent).mkdir(parents=True, exist_ok=True)
    results = {}
    for name in (*PICKLES[version], "optimized", *["disabled"] * (version == 2)):
        model = to_pickle(name, x := torch.randn(TOKENS[0]))
        with mhc_compile.disabled(model) if name == "disabled" else contextlib.nullcontext():
            torch.save(model, pickle_path(version, name))
        record(results, name, model, [x])
    safetensors.torch.save_file(results, folder / "results.safetensors")
    if version == 2:
        store_checkpoints()
        store_adapters()
