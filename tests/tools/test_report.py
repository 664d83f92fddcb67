import json

import pytest
import torch
from torch import nn

import mhc_compile
from mhc_compile import MHCError
from mhc_compile.passes import detect
from mhc_compile.runtime import matching
from mhc_compile.tools.report import explain
from tests.models import WIDTH, Block, Branch, Net, break_graph, compiled, inputs, mixed

MIXERS = ["blocks.0.mhc0", "blocks.0.mhc1", "blocks.1.mhc0", "blocks.1.mhc1"]


def hidden():
    return torch.randn(2, 7, WIDTH)


def count(module, op):
    return sum(str(node.target) == f"mhc.{op}.default" for node in module.graph.nodes)


def test_sites_are_those_that_prepare_attaches():
    net = Net(2)
    report = explain(net, inputs(), streams=3, kernels="reference")
    assert [site.module for site in report.sites] == ["blocks.0", "blocks.0", "blocks.1", "blocks.1"]
    assert report.chains == [report.sites]
    first = report.sites[0]
    assert first.source.endswith("x = x + self.attn(x)") and "models.py" in first.source
    assert (first.width, first.streams, first.branch, first.kernels) == (WIDTH, 3, "attn", "reference")
    assert report.model_parameters == sum(item.numel() for item in net.parameters())

    attached = dict(mhc_compile.named_parameters(mhc_compile.prepare(net, inputs(), streams=3, kernels="reference")))
    keys = [first.opening_mixer, *(site.mixer for site in report.sites)]
    assert {f"{key}_{part}" for key in keys for part in ("weight", "bias", "scale")} == set(attached)
    assert report.added_parameters == sum(item.numel() for item in attached.values())
    assert explain(net, inputs()).to_json() == report.to_json()

    stored = json.loads(report.to_json())
    assert [site["mixer"] for site in stored["sites"]] == MIXERS and stored["chains"] == [[0, 1, 2, 3]]
    assert all(text in str(report) for text in ("4 sites in 1 chain", "blocks.1.mhc1_*", "Recompute plan"))


@pytest.mark.parametrize("build", [lambda: Net(1, dropout=0.5), lambda: mixed(Net(1, dropout=0.5))])
def test_it_changes_nothing(build):
    net = build().eval()
    expected = net(inputs())
    net.train()
    keys, attributes = list(net.state_dict()), [set(vars(module)) for module in net.modules()]
    random = torch.get_rng_state()
    assert len(explain(net, inputs()).sites) == 2
    assert list(net.state_dict()) == keys and [set(vars(module)) for module in net.modules()] == attributes
    assert net.training and torch.equal(torch.get_rng_state(), random)
    assert torch.equal(net.eval()(inputs()), expected)


def test_a_compiled_model_is_explained_with_its_options():
    in_place, layer = Block(), Branch(WIDTH)
    in_place.compile(backend="mhc", options={"streams": 2, "kernels": "reference"})
    options = {"streams": 2, "kernels": "reference"}
    for model in (compiled(Block(), **options), in_place, compiled(lambda x: x + layer(x), **options)):
        assert {site.streams for site in explain(model, hidden()).sites} == {2}


def test_a_function_with_one_site_mixes_nothing():
    layer = Branch(WIDTH)
    report = explain(lambda x: x + layer(x), hidden())
    assert [(site.module, site.mixer) for site in report.sites] == [("layer", "layer.mhc0")]
    assert "mixes nothing" in str(report) and "mixes nothing" in report.to_html()
    assert not list(mhc_compile.named_parameters(layer))


def test_nothing_to_rewrite_gives_an_empty_report():
    report = explain(lambda x: x + x.tanh(), hidden())
    assert (report.sites, report.chains, report.added_parameters) == ([], [], 0)
    assert [add.reason for add in report.skipped] == [detect.NO_LAYER]
    assert report.graphs[0].after is report.graphs[0].before
    assert "no residual add to rewrite" in str(report)


def test_excluded_adds_are_listed_and_end_the_chain():
    report = explain(Net(3), inputs(), exclude="blocks.1")
    assert [[site.module for site in chain] for chain in report.chains] == [["blocks.0"] * 2, ["blocks.2"] * 2]
    assert [(add.module, add.reason) for add in report.skipped] == [("blocks.1", matching.EXCLUDED)] * 2


def test_one_graph_for_many_blocks_names_each_block_and_the_break():
    for _ in range(2):  # the second report comes from Dynamo's cache
        report = explain(Net(2, between=break_graph), inputs())
        assert [[site.mixer for site in chain] for chain in report.chains] == [MIXERS]
        assert [site.resumes for site in report.sites] == [False, False, True, False]
        assert len(report.breaks) == 1 and "graph_break" in report.breaks[0] and "models.py" in report.breaks[0]


def test_a_break_in_the_first_branch_hides_no_site():
    block = Block()
    block.attn.breaks = True
    report = explain(block, hidden())
    assert [site.code for site in report.sites] == ["x = x + self.attn(x)", "return x + self.mlp(x)"]
    assert report.breaks and "Graph breaks" in str(report) and not report.skipped


def test_a_frame_that_dynamo_gives_up_is_reported():
    class Looping(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = x + layer(x)
                if x.sum() > 0:
                    x = -x
            return x

    report = explain(Looping(nn.Linear(WIDTH, WIDTH)), hidden())
    assert [(site.code, site.graph) for site in report.sites] == [("x = x + layer(x)", None)]
    assert "x = x + layer(x)" in report.to_html()
    assert len(report.breaks) == 1 and "test_report.py" in report.breaks[0]


def test_torch_layers_point_at_their_own_file():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    first, second = explain(layer, hidden()).sites
    assert first.location.startswith("transformer.py:") and "TransformerEncoderLayer" in first.code
    assert second.trunk == ("norm",)


def test_predicted_memory_follows_the_call_and_the_option():
    net = Net(2)
    reports = [explain(net, inputs(length=length), recompute=2) for length in (3, 6, 12)]  # the last reuses a graph
    assert [report.saved_bytes / reports[0].saved_bytes for report in reports] == [1, 2, 4]
    assert [block.positions for block in reports[0].blocks] == [(0, 1), (2, 3)]
    kept = explain(net, inputs(length=12), recompute=False)
    assert reports[2].saved_bytes < kept.saved_bytes == reports[2].bytes_without_recompute


def test_traffic_counts_each_blocks_replays():
    report, row = explain(Net(2), inputs(), recompute=3), WIDTH * 4
    assert report.forward_bytes_per_token == 4 * 14 * row
    assert report.backward_bytes_per_token == (21 + 23 + 27 + 21) * row


def test_stages_show_each_pass_under_module_names():
    (graph,) = explain(Net(2), inputs(), recompute=4).graphs
    counts = {
        stage: [count(module, op) for op in ("read", "write", "write_read")] for stage, module in graph.stages.items()
    }
    assert counts == {"captured": [0, 0, 0], "rewrite": [5, 4, 0], "fuse": [1, 0, 4], "recompute": [1, 0, 4]}
    assert isinstance(graph.before, torch.fx.GraphModule) and graph.after is graph.stages["recompute"]
    assert "blocks_1_mlp_up_linear" in graph.code("captured") and "blocks_1_mhc1_weight" in graph.code()
    removed = [line for line in graph.diff().splitlines() if line.startswith("- ")]
    assert any("blocks_1_add" in line for line in removed) and not any("mlp_tanh:" in line for line in removed)
    assert all(graph.diffs.values())
    with pytest.raises(MHCError, match="'rewrite'"):
        graph.code("rewritten")


def test_checkpointed_blocks_are_shown_with_their_subgraphs():
    report = explain(Net(2, reentrant=False), inputs())
    assert [site.mixer for site in report.sites] == MIXERS
    assert report.graphs[0].code().count("mhc.write_read") == 4


def test_bad_calls_raise():
    with pytest.raises(MHCError, match="nearest valid name is 'streams'"):
        explain(Net(1), inputs(), stream=2)


def test_without_dynamo_the_sites_are_those_of_an_eager_call():
    with torch.compiler.set_stance("force_eager"):
        report = explain(Net(2), inputs())
    assert [site.mixer for site in report.sites] == MIXERS and not report.graphs
