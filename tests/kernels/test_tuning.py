"""The file of tuned tiles, as people save it, and the measure of a kernel's error."""

import json
import types

import pytest
import torch

from mhc_compile import MHCError, MHCWarning
from mhc_compile.definition import MIXINGS, Rule
from mhc_compile.kernels import reference, variants
from mhc_compile.kernels.variants import Variant

pytest.importorskip("triton")

from mhc_compile.kernels.triton import tiles, tuning
from mhc_compile.kernels.triton.tiles import Tile

VARIANT = Variant(Rule(iterations=3), 768, torch.device("cpu"), torch.float32)
TILE = Tile(32, 64, 8, 3, 1)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MHC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(encoding):
    file = tuning.save(VARIANT, (("gradients", TILE),))
    file.write_bytes(file.read_text().replace("\n", "\r\n").replace("64", "64.0").encode(encoding))
    assert tuning.load(VARIANT) == (("gradients", TILE),)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", [{"width": 512}, {"dtype": torch.bfloat16}, {"rule": Rule(2)}])
def test_other_shapes_keep_the_built_in_tiles(change):
    tuning.save(VARIANT, (("gradients", TILE),))
    assert tuning.load(VARIANT._replace(**change)) == ()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not JSON"),
        ('{"read": {"tokens"', "not JSON"),
        ("[]", "must be an object"),
        ({"raed": TILE._asdict()}, "no kernel 'raed'"),
        ({"read": list(TILE)}, "must have exactly tokens"),
        ({"read": TILE._replace(columns=48)._asdict()}, "columns of read must be a power of two .* not 48"),
        ({"read": TILE._replace(stages=0)._asdict()}, "stages of read must be a whole number"),
        ({"read": TILE._replace(warps=True)._asdict()}, "not true"),
        ({"read": TILE._replace(warps="4")._asdict()}, 'not "4"'),
    ],
)
def test_a_damaged_file_is_named_once_and_ignored(content, cause):
    file = tuning.save(VARIANT, ())
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.warns(MHCWarning, match=f"{file.name} is ignored: .*{cause}") as caught:
        assert tuning.load(VARIANT) == tuning.load(VARIANT) == ()
    assert len(caught) == 1


def test_a_folder_that_cannot_be_written(cache):
    cache.write_text("a file in the folder's place")
    with pytest.raises(MHCError, match="MHC_CACHE_DIR"):
        tuning.save(VARIANT, ())


def test_tiles_shrink_to_the_least_that_a_dot_takes():
    tile, seen = Tile(64, 32, 8, 3), []
    while tile := tiles.smaller(tile, lacks_threads=False):
        seen.append((tile.tokens, tile.columns, tile.stages))
    assert seen == [(64, 32, 2), (64, 32, 1), (32, 32, 1), (32, 16, 1), (16, 16, 1)]
    assert tiles.smaller(TILE, lacks_threads=True) == TILE._replace(warps=4)


@pytest.mark.parametrize("mixing", MIXINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_alone_stays_far_below_the_tolerance(mixing, dtype):
    for n, width, blends in [(2, 1, ()), (4, 2048, (False,)), (5, 24, (True, False) * 6 + (True,))]:
        rule = Rule(n, mixing, 3, single_pass=n == 5)
        variant = Variant(rule, width, VARIANT.device, dtype, (dtype,) * 3, dtype if blends else None, blends)
        assert max(error.size / error.tolerance for error in variants.errors(variant, reference)) < 0.5


@pytest.mark.parametrize("index", range(8))
def test_each_gradient_is_compared(index):
    def backward(*arguments):
        return [item * 1.01 if at == index else item for at, item in enumerate(reference.backward(*arguments))]

    path = types.SimpleNamespace(forward=reference.forward, backward=backward)
    errors = variants.errors(VARIANT._replace(branch_dtype=torch.float32, blends=(True,)), path)
    assert [error.is_tolerable for error in errors] == [at != 3 + index for at in range(11)]
