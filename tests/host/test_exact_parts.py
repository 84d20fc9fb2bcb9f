"""Keeping the first sampling steps, and named blocks, on exact attention."""

import pytest
import torch
from hosting import call, sample

SCHEDULE = torch.tensor([1.0, 0.99, 0.97, 0.95, 0.92, 0.88, 0.8, 0.63, 0.0])


@pytest.fixture
def is_exact(model, qkv):
    expected = call(model, *qkv, 2)
    return lambda patched, **extra: torch.allclose(call(patched, *qkv, 2, extra=extra), expected, atol=1e-5)


@pytest.mark.parametrize(("share", "steps"), [(0.0, 0), (0.01, 1), (0.25, 2), (0.3, 3), (1.0, 8)])
@pytest.mark.parametrize(
    "schedule",
    [SCHEDULE, SCHEDULE.flip(0), torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9, 0.7, 0.5, 0.3, 0.0])],
    ids=["falling", "rising", "there and back"],
)
def test_first_steps(patch, is_exact, share, steps, schedule):
    patched = patch(exact_first_steps=share)

    def sampler():
        return [is_exact(patched, sigmas=sigma[None], sample_sigmas=schedule) for sigma in schedule[:-1]]

    for _render in range(2):
        assert sample(patched, sampler) == [True] * steps + [False] * (8 - steps)


@pytest.mark.parametrize(
    ("rising", "sigma", "exact"),
    [(False, 0.98, True), (False, 1.1, True), (False, 0.0, False), (True, 0.7, True), (True, 1.0, False)],
)
def test_an_evaluation_within_or_beyond_a_step_belongs_to_that_step(patch, is_exact, rising, sigma, exact):
    schedule = SCHEDULE.flip(0) if rising else SCHEDULE
    assert is_exact(patch(exact_first_steps=0.25), sigmas=torch.tensor([sigma]), sample_sigmas=schedule) == exact


def test_blocks_that_the_model_numbers(patch, is_exact):
    patched = patch(exact_blocks="0, 3-4")
    assert [block for block in range(6) if is_exact(patched, block_index=block)] == [0, 3, 4]


def test_blocks_of_a_model_that_only_offers_block_patches(patch, model, is_exact):
    model.set_model_patch_replace(lambda x, extra: ("earlier", extra["original_block"](x)), "dit", "double_block", 2)
    patched = patch(exact_blocks="1-2")
    blocks = patched.model_options["transformer_options"]["patches_replace"]["dit"]
    extra = {"original_block": lambda _arguments: is_exact(patched)}
    assert {key[1]: run({}, extra) for key, run in blocks.items()} == {1: True, 2: ("earlier", True)}
    assert not is_exact(patched)


def test_a_model_that_publishes_its_block_is_not_patched(patch, model):
    """Any block patch turns off the prefix cache of Qwen-Image 2.1, which only the current host has."""

    class Cached(torch.nn.Module):
        def _forward(self, transformer_options):
            transformer_options["block_index"] = 0
            return "recomputed" if transformer_options.get("patches_replace", {}).get("dit") else "cached"

    model.model.diffusion_model = Cached()
    assert Cached()._forward(patch(exact_blocks="0").model_options["transformer_options"]) == "cached"


@pytest.mark.parametrize(("block", "warned"), [(60, False), (5, True)])
def test_blocks_that_match_nothing_are_pointed_out(patch, is_exact, shown, block, warned):
    patched = patch(exact_blocks="60")
    sample(patched, lambda: [is_exact(patched, sigmas=sigma[None], block_index=block) for sigma in SCHEDULE[:2]])
    assert ("exact_blocks has no effect" in shown["7"]) == warned


@pytest.mark.parametrize("text", ["0,47-49", " 0 , 47 - 49,\r\n", "0; 49\u201347", "0 47 48\t49", "0\uff0c47-49"])
def test_block_lists_as_people_type_them(plugin, text):
    assert plugin.nodes.attention.position.parse_blocks(text) == {0, 47, 48, 49}


@pytest.mark.parametrize("text", ["first", "-1", "1.5", "3-", "1-2-3", "0-999999999", "9" * 50])
def test_a_bad_block_list_is_refused_when_queued_and_when_run(plugin, patch, text):
    assert "exact_blocks" in plugin.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"].VALIDATE_INPUTS(text)
    with pytest.raises(ValueError, match="exact_blocks"):
        patch(exact_blocks=text)


@pytest.mark.parametrize("share", [-0.1, 20, float("nan")])
def test_a_bad_share_is_refused(patch, share):
    with pytest.raises(ValueError, match="exact_first_steps"):
        patch(exact_first_steps=share)
