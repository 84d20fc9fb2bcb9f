import pytest
from hosting import prompt


@pytest.fixture
def stress(plugin, shown):
    def run(attention, keys=1001, seconds=0):
        with prompt({"1": "KeelAttentionStress"}):
            output = plugin.NODE_CLASS_MAPPINGS["KeelAttentionStress"]().run(attention, True, 2, 20, keys, seconds)
        assert output["ui"]["text"] == output["result"]
        return output["result"][0]

    return run


@pytest.fixture
def kitchen(host, monkeypatch):
    return lambda function: monkeypatch.setitem(host.REGISTERED_ATTENTION_FUNCTIONS, "comfy_kitchen_int8", function)


@pytest.mark.parametrize("keys", [1, 1001])
@pytest.mark.parametrize(("attention", "backend"), [("keel int8", "dense INT8"), ("pytorch attention", "PyTorch")])
def test_one_call_passes_and_names_its_backend(stress, attention, backend, keys):
    text = stress(attention, keys)
    assert "Passed: 1 call" in text and f"100% on {backend}" in text


def test_the_default_length_passes(stress):
    assert "Passed: 1 call" in stress("keel int8", 299_521)


def test_a_backend_that_loses_the_last_key_is_caught(stress, kitchen, host):
    kitchen(lambda q, k, v, heads, **options: host.attention_pytorch(q, k[:, :, :-1], v[:, :, :-1], heads, **options))
    assert "WRONG RESULT in call 1" in stress("comfy kitchen attention")


def test_a_sustained_load_stops_at_the_first_result_that_is_not_finite(stress, kitchen, host):
    factors = iter([1, 1, float("nan")])
    kitchen(lambda *arguments, **options: host.attention_pytorch(*arguments, **options) * next(factors))
    assert "WRONG RESULT in call 3" in stress("comfy kitchen attention", seconds=3600)


def test_a_length_limit_is_reported_without_ending_the_prompt(stress, kitchen):
    def refuse(*_arguments, **_options):
        raise OverflowError("the stride does not fit")

    kitchen(refuse)
    assert "Refused: the stride does not fit" in stress("comfy kitchen attention")


def test_a_missing_backend_is_not_run(stress, host, monkeypatch):
    monkeypatch.delitem(host.REGISTERED_ATTENTION_FUNCTIONS, "comfy_kitchen_int8", raising=False)
    assert "Not run" in stress("comfy kitchen attention")


def test_cancel_ends_a_sustained_load(stress, comfy):
    comfy.model_management.interrupt_current_processing(True)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        stress("pytorch attention", seconds=3600)
