"""A later ComfyUI's code is followed where it can be streamed, and left whole where it cannot."""

import dataclasses
from collections import namedtuple

import pytest
import torch
from video_models import as_the_hosts, distance, evaluate, h3, normal, wan

ATTENTION = "pytorch attention"


def scaled(earlier):
    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options=None):
        return earlier(self, x, t_emb, mod_segments, rope_freqs, transformer_options).tanh_()

    return forward


def with_a_new_argument(earlier):
    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options=None, gain=2, **more):
        return earlier(self, x, gain * t_emb, mod_segments, rope_freqs, transformer_options)

    return forward


def with_a_new_option(earlier):
    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options=None):
        t_emb = t_emb * transformer_options.get("strength", 1)
        return earlier(self, x, t_emb, mod_segments, rope_freqs, transformer_options)

    return forward


def with_another_rope(earlier):
    def forward(self, x, rope_freqs=None, transformer_options=None):
        return earlier(self, x, rope_freqs.flip(1), transformer_options)

    return forward


def with_another_activation(earlier):
    def forward(self, x):
        return earlier(self, x.tanh())

    return forward


def mixing_rows(earlier):
    def forward(self, x):
        return earlier(self, x) + x.roll(1, 0)

    return forward


def mixing_rows_under_an_option(earlier):
    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options=None):
        x = x - x.mean(0) if "strength" in transformer_options else x
        return earlier(self, x, t_emb, mod_segments, rope_freqs, transformer_options)

    return forward


def different_when_long(earlier):
    def forward(self, x, rope_freqs=None, transformer_options=None):
        return earlier(self, x.flip(0) if len(x) > 300 else x, rope_freqs, transformer_options)

    return forward


def with_a_new_norm(earlier):
    def forward(self, x, rope_freqs=None, transformer_options=None):
        return earlier(self, x - x.mean(0), rope_freqs, transformer_options)

    return forward


def with_a_skip_connection(earlier):
    def forward(self, x, rope_freqs=None, transformer_options=None):
        return earlier(self, x, rope_freqs, transformer_options) + x

    return forward


@pytest.mark.parametrize(
    ("path", "alter", "whole"),
    [
        ("blocks.1", scaled, None),
        ("blocks.1", with_a_new_argument, None),
        ("blocks.1", with_a_new_option, None),
        ("blocks.1.attn", with_another_rope, None),
        ("blocks.1.mlp", with_another_activation, None),
        ("blocks.1.mlp", mixing_rows, ["block", "feed-forward"]),
        ("blocks.1", mixing_rows_under_an_option, ["block"]),
        ("blocks.1.attn", different_when_long, ["attention"]),
        ("blocks.1.attn", with_a_new_norm, ["attention"]),
        ("blocks.1.attn", with_a_skip_connection, ["attention"]),
    ],
)
def test_an_altered_block_gives_the_hosts_result(patch, shown, path, alter, whole):
    model = h3()
    before = evaluate(patch(ATTENTION, model, low_memory="off"))
    module = model.model.diffusion_model.get_submodule(path)
    as_the_hosts(module, alter(type(module).forward))
    expected, found = (evaluate(patch(ATTENTION, model, low_memory=mode), {"strength": 2}) for mode in ("off", "on"))
    assert distance(before, expected) > 1e-3
    assert distance(found, expected) < 1e-5
    assert shown["7"].count("left whole") == len(whole or ())
    for part in whole or ():
        assert f"The {part} is left whole, as it is not one that this version of Keel knows" in shown["7"]


@dataclasses.dataclass(frozen=True)
class Record:
    video: torch.Tensor
    audio: torch.Tensor
    note: str = "of no size"

    def __iter__(self):
        return iter((self.video, self.audio))


def renamed(earlier, container):
    def forward(self, stream, times, video_seg, sound, *others, gain=3, **more):
        return container(*(gain * out for out in earlier(self, stream, times, video_seg, sound, *others, **more)))

    return forward


@pytest.mark.parametrize("container", [lambda *both: both, lambda *both: [*both], namedtuple("Pair", "v a"), Record])
def test_the_final_layer_streams_whatever_it_takes_and_returns(patch, shown, container):
    model, rows = h3(blocks=1), []
    layer = model.model.diffusion_model.final_layer
    altered = renamed(type(layer).forward, container)

    def counted(self, x, t_emb, video_seg, *others):
        rows.extend([video_seg[1] - video_seg[0]] * (self is layer))
        return altered(self, x, t_emb, video_seg, *others)

    as_the_hosts(layer, counted)
    expected, found = (evaluate(patch(ATTENTION, model, low_memory=mode)) for mode in ("off", "on"))
    assert distance(found, expected) < 1e-5 and "left whole" not in shown["7"]
    assert rows[0] == 7 * 64 == sum(rows[1:]) and len(rows) > 3


def test_a_result_that_does_not_hold_rows_is_not_joined_even_if_it_is_as_long_as_a_chunk(patch, shown):
    model = h3(blocks=1)
    model.model.latent[1] = normal(1, 32, 2, 7 * 16)
    expected, found = (evaluate(patch(ATTENTION, model, low_memory=mode)) for mode in ("off", "on"))
    assert found.shape == expected.shape and distance(found, expected) < 1e-5


def test_a_head_that_depends_on_the_cut_is_left_whole(patch, shown):
    model = wan(blocks=1)
    head = model.model.diffusion_model.head
    earlier = type(head).forward
    as_the_hosts(head, lambda self, x, e: earlier(self, x, e).cumsum(1))
    expected, found = (evaluate(patch(ATTENTION, model, low_memory=mode)) for mode in ("off", "on"))
    assert distance(found, expected) < 1e-5
    assert "The head is left whole, as it is not one that this version of Keel knows" in shown["7"]


def test_a_variant_that_goes_round_its_blocks_forward_is_not_said_to_be_streamed(patch, shown):
    model = wan(blocks=1)
    network = model.model.diffusion_model
    network.__class__ = type("Animate", (type(network),), {"__module__": type(network).__module__})
    (block,) = network.blocks
    block.__class__ = type("Own", (type(block),), {"__call__": type(block).forward})
    evaluate(patch(ATTENTION, model, low_memory="on"))
    assert "the blocks cannot be streamed" in shown["7"] and "are streamed" not in shown["7"]
    assert "The block is left whole, as this model does not call it in the usual way" in shown["7"]
