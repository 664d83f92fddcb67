"""From a target on the command line to a model with example inputs, and the flags that commands share."""

import contextlib
import importlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

from mhc_compile.compat import inspection
from mhc_compile.compat.tensors import tree_map_only
from mhc_compile.errors import MHCError
from mhc_compile.model.preserving import arguments
from mhc_compile.options import STREAM_DTYPES, Options

Name = Annotated[
    str,
    typer.Argument(
        metavar="TARGET", help="A transformers id, type or folder, an adapter, a timm name, or file.py:factory."
    ),
]
Batch = Annotated[int, typer.Option(min=1, help="The batch size of generated inputs.")]
Length = Annotated[int | None, typer.Option(min=1, help="Tokens per sequence; by default 128, if they fit.")]
Device = Annotated[str | None, typer.Option(help="Where the model is built: cpu, cuda or meta.")]
Dtype = Annotated[str | None, typer.Option(help="The model's dtype: float32, bfloat16 or float16.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="SHAPE", help="An input of your own, as 2x16x64 or input_ids=2x128:int64."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A field of the config, or a keyword for timm or the factory."),
]
Streams = Annotated[int | None, typer.Option(help="The number of streams; 4 by default.")]
Mixing = Annotated[str | None, typer.Option(help="sinkhorn (default), identity, permutations or unconstrained.")]
Iterations = Annotated[int | None, typer.Option(help="Sinkhorn rounds; 20 by default.")]
SinglePass = Annotated[bool | None, typer.Option("--single-pass", help="Read with the weights of the mixer before.")]
Static = Annotated[bool | None, typer.Option("--static", help="Mix alike for every token, with no projection.")]
Include = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Rewrite only these modules.")]
Exclude = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Leave these modules plain.")]
Recompute = Annotated[str | None, typer.Option(help="Sites in a recompute segment, auto (default) or false.")]
Kernels = Annotated[str | None, typer.Option(help="auto (default), triton, cpp or reference.")]
StreamDtype = Annotated[str | None, typer.Option(help="The streams' dtype; by default the trunk's.")]

LENGTH = 128
ADAPTER_CONFIG = "adapter_config.json"
_INPUT = re.compile(r"(?:(?P<name>\w+)=)?(?P<shape>\d+(?:[x,]\d+)*)(?::(?P<dtype>\w+))?")


@dataclass(frozen=True)
class Target:
    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


def options(**flags: Any) -> dict[str, Any]:
    """The backend's options for the flags that were given, checked before any model is built."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    if isinstance(given.get("recompute"), str):
        given["recompute"] = _value(given["recompute"])
    Options.parse(given)
    return given


def load(
    name: str,
    *,
    weights: bool = True,
    batch: int = 1,
    length: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
    inputs: Sequence[str] | None = None,
    settings: Sequence[str] | None = None,
) -> Target:
    """Build a target with random weights. Nothing but a config is downloaded.

    Without ``weights``, a transformers or timm model is on the meta device and in its config's dtype, unless
    ``device`` or ``dtype`` say otherwise. A factory's model stays as it was made, with the same exception.
    """
    if dtype is not None and dtype not in STREAM_DTYPES:
        raise MHCError(f"--dtype must be one of {', '.join(STREAM_DTYPES)}, not {dtype!r}.")
    keywords, own = dict(map(_setting, settings or ())), [_input(text) for text in inputs or ()]
    is_factory = re.search(r"\.py(:[^/\\]*)?$", name) is not None
    device = device or (None if is_factory or weights else "meta")
    with blamed_on(f"The device {device!r} cannot be used"):
        where = torch.empty(0, device=device).device
    with blamed_on(f"Could not build {name}"), where if device else contextlib.nullcontext():
        if is_factory:
            target = _from_factory(name, keywords)
        elif _is_timm(name):
            target = _from_timm(name.removeprefix("timm/"), keywords, batch)
        else:
            adapter = _adapter(name)
            config = _config(name, keywords) if adapter is None else _base_config(name, adapter, keywords)
            target = _from_config(config, batch, length, adapter)
            dtype = dtype or (None if weights else str(config.dtype).removeprefix("torch."))
    if own:
        args = tuple(tensor for keyword, tensor in own if keyword is None)
        target = replace(target, args=args, kwargs={keyword: tensor for keyword, tensor in own if keyword})
    if not target.args and not target.kwargs:
        raise MHCError(
            f"{name} comes with no example inputs. Give their shapes, as in --input 2x16x64 or --input 2x128:int64"
            + (", or return (model, args) from the factory." if is_factory else ".")
        )
    return _moved(target, where if device else None, STREAM_DTYPES.get(dtype or ""))


@contextlib.contextmanager
def blamed_on(what: str, advice: str = "") -> Iterator[None]:
    """Turn a failure in the user's or a library's code into a message."""
    try:
        with inspection.plain_errors():
            yield
    except MHCError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n\n")[0]
        raise MHCError(f"{what}: {type(error).__name__}: {cause}\n{advice}".strip()) from error


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key:
        raise MHCError(f"--set takes KEY=VALUE, as in --set num_hidden_layers=2, not {text!r}.")
    return key, _value(value)


def _input(text: str) -> tuple[str | None, Tensor]:
    """Integers are ones, which are valid as tokens and as a mask."""
    match = _INPUT.fullmatch(text)
    dtype = getattr(torch, match["dtype"] or "float32", None) if match else None
    if match is None or not isinstance(dtype, torch.dtype):
        raise MHCError(f"--input takes [NAME=]SHAPE[:DTYPE], as in 2x16x64 or input_ids=2x128:int64, not {text!r}.")
    make = torch.randn if dtype.is_floating_point else torch.ones
    return match["name"], make([int(size) for size in re.split("[x,]", match["shape"])], dtype=dtype)


def _moved(target: Target, device: torch.device | None, dtype: torch.dtype | None) -> Target:
    if isinstance(target.model, nn.Module) and (device or dtype):
        target.model.to(device=device, dtype=dtype)

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)

    return Target(target.model, *tree_map_only(Tensor, move, (target.args, target.kwargs)))


def _library(name: str) -> ModuleType:
    if importlib.util.find_spec(name) is None:
        package = "peft" if name == "peft" else "'mhc-compile[models]'"
        raise MHCError(f"This target needs {name}. Install it with: pip install {package}")
    return importlib.import_module(name)


def _from_factory(name: str, keywords: dict[str, Any]) -> Target:
    file, _, function = name.rpartition(":")
    if not file.endswith(".py") or not function:
        raise MHCError(f"Name the function that builds the model, as in {name.rstrip(':')}:make_model.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise MHCError(f"There is no file {file}.")
    spec = importlib.util.spec_from_file_location("_mhc_target_" + re.sub(r"\W", "_", path.stem), path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it finds its neighbours
    try:
        spec.loader.exec_module(module)
        if not callable(factory := getattr(module, function, None)):
            raise MHCError(f"{file} has no function or class {function!r}.")
        made = factory(**keywords)
    finally:
        sys.path.remove(str(path.parent))
    model, *examples = made if isinstance(made, tuple | list) and made else (made,)
    if not callable(model) or len(examples) > 2:
        raise MHCError(f"{name} must return a model, (model, args) or (model, args, kwargs), not {made!r:.80}.")
    return Target(model, *arguments(model, examples[0] if examples else (), examples[1] if examples[1:] else None))


def _is_timm(name: str) -> bool:
    if Path(name).exists() or "/" in name.removeprefix("timm/"):
        return False
    if name.startswith("timm/"):
        return True
    return importlib.util.find_spec("timm") is not None and _library("timm").is_model(name)


def _from_timm(name: str, keywords: dict[str, Any], batch: int) -> Target:
    model = _library("timm").create_model(name, pretrained=False, **keywords)
    channels, *size = model.pretrained_cfg["input_size"]
    size = keywords.get("img_size", size)
    size = [size, size] if isinstance(size, int) else size
    return Target(model, (torch.randn(batch, keywords.get("in_chans", channels), *size),))


def _adapter(name: str) -> Any:
    """The PEFT config of an adapter's folder, or None."""
    path = Path(name).expanduser()
    folder = path.parent if path.name == ADAPTER_CONFIG else path
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    with blamed_on(f"Could not read {folder / ADAPTER_CONFIG}"):
        adapter = _library("peft").PeftConfig.from_pretrained(str(folder))
    adapter.inference_mode = False
    if isinstance(getattr(adapter, "init_lora_weights", None), str):
        adapter.init_lora_weights = True  # the other ways start from trained weights or from data
    if (folder / "config.json").is_file():
        adapter.base_model_name_or_path = str(folder)
    return adapter


def _base_config(name: str, adapter: Any, keywords: dict[str, Any]) -> Any:
    fix = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the base model's folder or id."
    if not adapter.base_model_name_or_path:
        raise MHCError(f"The adapter {name} does not name its base model. {fix}")
    try:
        config = _config(adapter.base_model_name_or_path, {})
    except MHCError as error:
        cause = str(error).partition("\n")[0]
        raise MHCError(f"The base model of the adapter {name} cannot be read. {cause}\n{fix}") from error
    return _with_settings(config, keywords)


def _config(name: str, keywords: dict[str, Any]) -> Any:
    transformers, path = _library("transformers"), Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise MHCError(f"The folder {name} has no config.json and no {ADAPTER_CONFIG}.")
    if not path.exists() and name.startswith((".", "/", "~")):
        raise MHCError(f"There is no file or folder {name}.")
    if not path.exists() and name in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.for_model(name)
    else:
        advice = "A target is a transformers id, type or folder, a timm name, or file.py:factory."
        with blamed_on(f"Could not read a config for {name}", advice):
            config = transformers.AutoConfig.from_pretrained(path if path.exists() else name, trust_remote_code=False)
    return _with_settings(config, keywords)


def _with_settings(config: Any, keywords: dict[str, Any]) -> Any:
    if keywords:
        # Fields that follow from others, such as head_dim, are derived again where the config has its default.
        config = type(config).from_dict(_fields(config, keywords, is_stored=bool(config.name_or_path)))
    config.use_cache = config.get_text_config().use_cache = False
    return config


def _fields(config: Any, keywords: dict[str, Any], is_stored: bool) -> dict[str, Any]:
    """The config's fields with the settings. Those that only its language model has go there."""
    stored = config.to_dict() if is_stored else {}
    given = {config.attribute_map.get(key, key): value for key, value in keywords.items() if hasattr(config, key)}
    if rest := {key: value for key, value in keywords.items() if not hasattr(config, key)}:
        text = config.get_text_config()
        part = next((key for key in config.sub_configs if getattr(config, key, None) is text), None)
        if part is None:
            raise MHCError(f"{type(config).__name__} has no field {next(iter(rest))!r}.")
        given[part] = _fields(text, rest, is_stored=True)
    field = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if field in given:
        before, depth = getattr(config, field), given[field]
        if type(depth) is not int or depth < 1:
            raise MHCError(f"{field} must be a whole number of at least 1, not {depth!r}.")
        # A list with an entry for each layer is cut or repeated. A short list may have that length by chance.
        for key, value in stored.items():
            if isinstance(value, list | tuple) and len(value) == before and ("layer" in key or before > 8):
                stored[key] = [value[index % before] for index in range(depth)]
        if overrides := {int(index): value for index, value in (stored.get("per_layer_config") or {}).items()}:
            stored["per_layer_config"] = {i: overrides[i % before] for i in range(depth) if i % before in overrides}
    return stored | given


def _from_config(config: Any, batch: int, length: int | None, adapter: Any) -> Target:
    transformers = _library("transformers")
    names = [(getattr(adapter, "auto_mapping", None) or {}).get("base_model_class", ""), *(config.architectures or ())]
    if getattr(adapter, "task_type", None):
        wrapper = _library("peft").MODEL_TYPE_TO_PEFT_MODEL_MAPPING[adapter.task_type].__name__
        automatic = getattr(transformers, wrapper.replace("Peft", "Auto"), transformers.AutoModel)
        model = automatic.from_config(config)
    elif (architecture := next(filter(None, (getattr(transformers, name, None) for name in names)), None)) is not None:
        model = architecture(config)
    else:
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (masked or config.is_encoder_decoder)
        model = (transformers.AutoModelForCausalLM if causal else transformers.AutoModel).from_config(config)
    examples = _examples(model, batch, length)
    if adapter is not None:
        adapter.base_model_name_or_path = model.name_or_path or None  # or PEFT warns that the base was renamed
        model = _library("peft").get_peft_model(model, adapter)
    return Target(model.float(), (), examples)


def _examples(model: Any, batch: int, length: int | None) -> dict[str, Tensor]:
    config, text = model.config, model.config.get_text_config()
    vision = getattr(config, "vision_config", config)
    limit = getattr(text, "max_position_embeddings", None) or LENGTH
    length = length or (min(LENGTH, limit) if limit > 0 else LENGTH)

    def tokens() -> Tensor:
        return torch.randint(text.vocab_size, (batch, length))

    def pixels() -> Tensor:
        size = getattr(vision, "image_size", 224)
        return torch.randn(batch, getattr(vision, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size))

    makers = {
        "input_ids": tokens,
        "pixel_values": pixels,
        "input_values": lambda: torch.randn(batch, 16000),
    }
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        makers["input_features"] = lambda: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    two_towers = hasattr(model, "text_model") and hasattr(model, "vision_model")
    names = ["input_ids", "pixel_values"] if two_towers else [model.main_input_name]
    examples = {name: makers[name]() for name in names if name in makers}
    if examples and config.is_encoder_decoder and hasattr(text, "vocab_size"):
        examples["decoder_input_ids"] = tokens()
    return examples
