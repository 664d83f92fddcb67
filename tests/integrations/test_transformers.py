"""transformers, timm and PEFT: the outside oracle, generation, checkpointing, and their own checkpoints."""

import copy
import inspect
import subprocess
import sys
import types

import peft
import pytest
import torch
import transformers
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection, DeepseekV4HyperHead

import mhc_compile
from tests.models import WIDTH, Net, compiled, inputs, mixed
from tests.oracles import zoo
from tests.oracles.by_hand import Chain, assert_same, chains, outcome, randomise, stored_plan

IDS = zoo.ids()
pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected")


def with_deepseeks_modules(net, x):
    config = types.SimpleNamespace(hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6, rms_norm_eps=1e-6, hidden_size=WIDTH)
    owners = [(net.blocks[0], "mhc_open")] + [(block, name) for block in net.blocks for name in ("mhc0", "mhc1")]
    *mixers, last = [
        [getattr(owner, f"{name}_{part}") for part in ("weight", "bias", "scale")] for owner, name in owners
    ]
    first = net.embed(x)
    streams = first.unsqueeze(2).repeat(1, 1, 4, 1)
    for mixer, branch in zip(mixers, [item for block in net.blocks for item in (block.attn, block.mlp)], strict=True):
        values = dict(zip(("fn", "base", "scale"), mixer, strict=True))
        post, comb, read = torch.func.functional_call(DeepseekV4HyperConnection(config), values, (streams,))
        read = first if mixer is mixers[0] else read  # as DeepSeek-V4.1 enters its chain
        streams = post.unsqueeze(-1) * branch(read).unsqueeze(-2) + comb.mT @ streams
    values = {"hc_fn": last[0][:4], "hc_base": last[1][:4], "hc_scale": last[2][:1]}
    return net.head(torch.func.functional_call(DeepseekV4HyperHead(config), values, (streams,)))


@pytest.mark.inductor
@pytest.mark.parametrize("kernels", ["reference", "cpp", "triton"])
def test_equals_deepseek_v4(kernels):
    device = "cuda" if kernels == "triton" and torch.cuda.is_available() else "cpu"
    net, x = mixed(Net(depth=2)).to(device), inputs().to(device)
    assert_same(
        outcome(net, lambda: compiled(net, kernels=kernels)(x)), outcome(net, lambda: with_deepseeks_modules(net, x))
    )


def logits(model, ids=IDS, **keywords):
    return model(input_ids=ids, **{"use_cache": False, **keywords}).logits


@pytest.fixture(scope="module")
def prepared_llama():
    return randomise(mhc_compile.prepare(zoo.CASES["llama"].build(), *zoo.causal_tokens()))


@pytest.fixture
def llama(prepared_llama):
    return copy.deepcopy(prepared_llama)


def decoder_by_hand(model, ids=IDS):
    body = model.model
    hidden = body.embed_tokens(ids)
    rotary, chain = body.rotary_emb(hidden, torch.arange(ids.shape[1])[None]), Chain(hidden, body.layers[0])
    for layer in body.layers:
        chain.site(layer.self_attn(layer.input_layernorm(chain.hidden), rotary, None)[0], layer, "mhc0")
        chain.site(layer.mlp(layer.post_attention_layernorm(chain.hidden)), layer, "mhc1")
    return model.lm_head(body.norm(chain.hidden))


@pytest.mark.inductor
def test_llama_under_inductor_with_dynamic_shapes(llama):
    run = torch.compile(llama, backend="mhc", dynamic=True, fullgraph=True)
    for ids in (IDS, zoo.ids(9)):
        with torch.no_grad():
            assert_same(logits(run, ids), decoder_by_hand(llama, ids))


def test_generate_and_the_inner_model(llama):
    assert "input_ids" in inspect.signature(llama.forward).parameters
    assert_same(llama.lm_head(llama.model(input_ids=IDS, use_cache=False).last_hidden_state), decoder_by_hand(llama))
    for use_cache in (True, False):
        result = compiled(llama.eval()).generate(
            IDS[:, :5],
            max_new_tokens=4,
            min_new_tokens=4,
            use_cache=use_cache,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert_same(torch.stack(result.logits, 1), decoder_by_hand(llama, result.sequences)[:, 4:-1])


def test_hidden_states_are_the_reads(llama):
    result = compiled(llama)(input_ids=IDS, use_cache=False, output_hidden_states=True)
    assert_same(result.logits, decoder_by_hand(llama))
    assert torch.equal(result.hidden_states[0], llama.model.embed_tokens(IDS))


@pytest.mark.parametrize("bare", [False, True])
def test_gradient_checkpointing(prepared_llama, bare):
    model = zoo.CASES["llama"].build() if bare else copy.deepcopy(prepared_llama)
    model.gradient_checkpointing_enable()
    run = compiled(model)
    logits(run)
    assert stored_plan(model) == stored_plan(prepared_llama)
    expected = outcome(randomise(model), lambda: decoder_by_hand(model))
    assert_same(outcome(model, lambda: logits(run)), expected)
    assert_same(outcome(model, lambda: logits(model)), expected)


def test_timm_checkpointing():
    case = zoo.CASES["timm_vit"]
    model, (args, _) = case.build(), case.inputs()
    model.set_grad_checkpointing()
    run = compiled(model)
    run(*args)
    assert chains(model) == (4,)
    checkpointed = outcome(randomise(model), lambda: run(*args))
    model.set_grad_checkpointing(False)
    assert_same(checkpointed, outcome(model, lambda: run(*args)))


@pytest.mark.filterwarnings("error::mhc_compile.MHCWarning")
def test_experts_that_break_the_graph(prepared_llama):
    model = zoo.CASES["qwen3_moe"].build()
    model.set_experts_implementation("eager")
    run = compiled(model)
    logits(run)
    assert stored_plan(model) == stored_plan(prepared_llama)
    assert_same(outcome(randomise(model), lambda: logits(run)), outcome(model, lambda: decoder_by_hand(model)))


def test_a_reshape_hides_no_site():
    model = zoo.hf("GPT2LMHeadModel", zoo.GPT, n_layer=12)()
    for batch in (2, 5):
        assert (
            len(mhc_compile.explain(model, (), {"input_ids": IDS[:1].repeat(batch, 1), "use_cache": False}).sites) == 24
        )


@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_save_pretrained(llama, shard, tmp_path):
    llama.save_pretrained(tmp_path, max_shard_size=shard)
    assert not hasattr(llama.config, "fusion_config")
    restored = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for model in (
        copy.deepcopy(restored),
        mhc_compile.load(restored, tmp_path),
        mhc_compile.load(zoo.CASES["llama"].build(), tmp_path),
    ):
        torch.testing.assert_close(model.state_dict(), llama.state_dict(), rtol=0, atol=0)
    assert_same(logits(model), decoder_by_hand(llama))
    assert chains(transformers.AutoModel.from_pretrained(tmp_path)) == (4,)
    half = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert torch.equal(half.model.layers[1].mhc0_weight, llama.model.layers[1].mhc0_weight)


@pytest.mark.parametrize("name", ["gpt2", "qwen3_moe", "hf_vit"])
def test_save_pretrained_with_tied_split_and_renamed_weights(name, tmp_path):
    case = zoo.CASES[name]
    model = randomise(mhc_compile.prepare(case.build(), *case.inputs()))
    model.save_pretrained(tmp_path)
    mhc_compile.save(model, tmp_path / "whole")
    for loaded in (
        type(model).from_pretrained(tmp_path),
        *(mhc_compile.load(case.build(), path) for path in (tmp_path, tmp_path / "whole")),
    ):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_from_pretrained_fails_without_the_package_and_restores_with_it(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    code = """
import sys, pytest, transformers
with pytest.raises(ValueError, match="import mhc_compile"):
    transformers.LlamaForCausalLM.from_pretrained(sys.argv[1])
import mhc_compile
assert len(list(mhc_compile.named_parameters(transformers.LlamaForCausalLM.from_pretrained(sys.argv[1])))) == 15
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_lora_trains_and_saves_its_mixers(tmp_path):
    model = zoo.CASES["lora_llama"].build()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.01)
    logits(compiled(model)).square().mean().backward()
    optimizer.step()
    assert all(value.any() for name, value in mhc_compile.named_parameters(model) if name.endswith("weight"))
    model.save_pretrained(tmp_path)
    base = mhc_compile.remove(copy.deepcopy(model)).unload()
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_same(logits(loaded), decoder_by_hand(model.get_base_model()))
    assert_same(logits(loaded.merge_and_unload()), decoder_by_hand(model.get_base_model()))


def test_a_break_inside_a_checkpointed_layer(llama):
    llama.gradient_checkpointing_enable()
    for layer in llama.model.layers:
        layer.mlp.act_fn.register_forward_hook(lambda *args: torch._dynamo.graph_break())
    assert_same(outcome(llama, lambda: logits(compiled(llama))), outcome(llama, lambda: decoder_by_hand(llama)))
