"""The rule by which the nodes and diffusers find the text in joint attention."""

import pytest
import torch

from keel_attention.integrations.text_rows import TextRows


def rows(*lengths):
    return [torch.zeros(1, length, 2) for length in lengths]


@pytest.mark.parametrize(
    ("lengths", "text"),
    [
        ((8, 100), [(0, 8)]),
        ((100, 8), [(100, 108)]),
        ((8, 100, 4), [(0, 8), (108, 112)]),
        ((8, 100, 60), [(0, 8)]),
        ((100, 100), []),
        ((0, 100), []),
    ],
)
def test_text_is_the_parts_under_half_of_the_longest(lengths, text):
    with TextRows() as seen:
        torch.cat(rows(*lengths), 1)
    assert (seen.among(sum(lengths)), seen.among(sum(lengths) + 1)) == (text, [])


@pytest.mark.parametrize(
    ("join", "text"),
    [
        (lambda parts: torch.concat(tensors=parts, dim=-2), [(0, 8)]),
        (lambda parts: torch.concatenate(parts, axis=1), [(0, 8)]),
        (lambda parts: torch.cat([part[:, None] for part in parts], dim=2), [(0, 8)]),
        (lambda parts: torch.cat([part.mT for part in parts], -1), []),
        (lambda parts: torch.cat([part.transpose(0, 1) for part in parts]), []),
    ],
)
def test_each_way_to_join_rows_counts_and_channels_and_batches_do_not(join, text):
    with TextRows() as seen:
        join(rows(8, 100))
    assert seen.among(108) == text


def test_a_later_join_does_not_hide_the_text():
    with TextRows() as seen:
        for lengths in [(8, 100), (90, 10), (8, 100), (104, 4)]:
            torch.cat(rows(*lengths), 1)
    assert seen.among(108) == [(0, 8), (104, 108)]
    seen.forget()
    assert seen.among(108) == []
