"""Bad input, and valid calls that no kernel takes."""

import logging
import math

import pytest
import torch
from judge import assert_attends, noise

from keel_attention import attend, attention, native
from keel_attention.errors import Unsupported

pytestmark = [pytest.mark.windows, pytest.mark.oldest_torch]
X = torch.zeros(1, 4, 8, 64)
BAD = [
    (TypeError, "q must be a torch.Tensor", {"q": [1]}),
    (TypeError, "k must be bfloat16", {"k": X.int()}),
    (TypeError, "v must be a dense tensor", {"v": X.to_sparse()}),
    (ValueError, r"q must be \[..., rows, dim\]", {"q": X[0, 0, 0]}),
    (ValueError, "k must be on q's device", {"k": X.to("meta")}),
    (ValueError, "k must have q's head size", {"k": X[..., :32]}),
    (ValueError, "batches of q, k and v must broadcast", {"q": X.expand(2, -1, -1, -1), "k": X.expand(3, -1, -1, -1)}),
    (ValueError, "v must have k's", {"v": X[:, :, :4]}),
    (ValueError, "4 heads must be a multiple of k's 3", {"k": X[:, :3], "v": X[:, :3]}),
    (ValueError, "head size of at least 1", {"q": X[..., :0], "k": X[..., :0]}),
    (TypeError, "attn_mask must be a torch.Tensor", {"attn_mask": True}),
    (TypeError, "attn_mask must be a dense boolean", {"attn_mask": torch.ones(8, dtype=torch.int64)}),
    (ValueError, r"attn_mask must broadcast to \[1, 4, 8, 8\]", {"attn_mask": torch.ones(7)}),
    (ValueError, "attn_mask must broadcast", {"attn_mask": torch.ones(1, 1, 1, 8, 8)}),
    (ValueError, "attn_mask must be on q's device", {"attn_mask": torch.ones(8, device="meta")}),
    (TypeError, "scale must be a number", {"scale": "1"}),
    (ValueError, "scale must be finite", {"scale": math.nan}),
    (ValueError, "scale must be finite", {"scale": 1e300}),
    (TypeError, "is_causal must be a bool", {"is_causal": "no"}),
    (TypeError, "return_lse must be a bool", {"return_lse": 1}),
    (ValueError, "backend must be one of", {"backend": "sage"}),
    (ValueError, "kernel must be None, one of", {"kernel": "ada"}),
    (ValueError, "kernel must be None with", {"kernel": "portable", "backend": "pytorch"}),
    (TypeError, "scratch_limit must be a whole number", {"scratch_limit": 1.5}),
    (ValueError, "scratch_limit must not be negative", {"scratch_limit": -1}),
]


@pytest.mark.parametrize(("error", "message", "change"), BAD, ids=[message for _, message, _ in BAD])
def test_bad_input_names_the_argument(error, message, change):
    with pytest.raises(error, match=message):
        attention(**{"q": X, "k": X, "v": X} | change)


NO_KERNEL = {
    "over 256": lambda device: noise(dim=384, device=device),
    "different dtypes": lambda device: (*noise(dtype=torch.float32, device=device)[:2], noise(device=device)[2]),
    "float64": lambda device: noise(dtype=torch.float64, device=device),
    "v's head size": lambda device: (*noise(device=device)[:2], noise(dim=64, device=device)[2]),
    "gradients": lambda device: [x.requires_grad_() for x in noise(device=device)],
}


@pytest.mark.parametrize("reason", NO_KERNEL)
def test_a_call_with_no_kernel_raises_or_falls_back_with_one_log_line(device, reason, caplog, monkeypatch):
    monkeypatch.setattr("keel_attention.log.logged", set())
    q, k, v = NO_KERNEL[reason](device)
    with pytest.raises(Unsupported, match=reason):
        attention(q, k, v, backend="int8")
    with caplog.at_level(logging.INFO, "keel"):
        results = [attend(q, k, v, backend="int8"), attend(q, k, v, backend="precise"), attention(q, k, v)]
    assert sum(reason in line for line in caplog.messages) == 1
    for out in results:
        assert_attends(out.detach(), q.detach(), k.detach(), v.detach(), bound=0.008)


@pytest.mark.parametrize("options", [{}, {"return_lse": True, "scratch_limit": 0}], ids=["whole", "in pieces"])
def test_gradients_flow_through_auto(device, options):
    q, k, v = (x.requires_grad_() for x in noise(queries=40, keys=50, dtype=torch.float32, device=device))
    result = attention(q, k, v, **options)
    gradients = torch.autograd.grad((result[0] if options else result).square().sum(), (q, k, v))
    expected = torch.autograd.grad(torch.nn.functional.scaled_dot_product_attention(q, k, v).square().sum(), (q, k, v))
    torch.testing.assert_close(gradients, expected, atol=1e-3, rtol=1e-3)


def test_a_kernel_that_does_not_fit_the_call_says_so():
    with pytest.raises(Unsupported, match="no hopper kernel takes"):
        attention(*noise(dim=256), backend="int8", kernel="hopper")


@pytest.mark.parametrize(
    ("cut", "keys", "message"), [(0, 8, "scratch is too small"), (8, 8, "not a plan's"), (0, 9, "not the plan's")]
)
def test_the_operator_reports_misuse_instead_of_throwing(cut, keys, message):
    q, none, scratch = torch.zeros(1, 1, 8, 64), torch.empty(0), torch.empty(16, dtype=torch.uint8)
    module = native.load()
    made = module.Plan(module.Problem((1, 1, 1, 8, keys, 64)), module.Options(), None)
    plan = torch.frombuffer(bytearray(bytes(made)), dtype=torch.uint8)
    status = native.operator()(q, q, q, none, none, q.clone(), none, scratch, plan[cut:], 1.0, 1.0, 0.0, 0.0, 0, 0)
    assert status == -1
    assert message in native.load().operator_error()
