import json

import numpy as np
import pytest
import torch
from PIL import ImageColor


@pytest.fixture
def diagnostics(plugin):
    return plugin.NODE_CLASS_MAPPINGS["KeelAttentionDiagnostics"]


@pytest.fixture
def columns_with(plugin):
    """The x of every column in the plot's first panel that holds a colour."""

    def find(flight, colour):
        panel = np.array(plugin.nodes.ui.plot.draw_flight(flight))[56:168]
        return np.flatnonzero((panel == ImageColor.getrgb(colour)).all(-1).any(0))

    return find


def samples(powers):
    unknown = dict.fromkeys(("temperature_c", "clock_mhz", "memory_mib"))
    return [{"seconds": second, "device": 0, "power_w": power, **unknown} for second, power in enumerate(powers)]


def test_outputs(diagnostics):
    output = diagnostics().report()
    text, data, plot = output["result"]
    assert output["ui"]["text"] == (text,)
    assert json.loads(data)["versions"]["ComfyUI"] in text
    assert plot.shape == (1, 900, 1200, 3) and plot.dtype == torch.float32 and 0 <= plot.min() < plot.max() == 1


def test_it_is_never_cached(diagnostics):
    assert diagnostics.IS_CHANGED() != diagnostics.IS_CHANGED()


def test_the_comparison_is_made_on_request_only(diagnostics):
    assert json.loads(diagnostics().report()["result"][1])["comparison"] == []
    text, data, _ = diagnostics().report(compare_backends=True)["result"]
    backends = [row["backend"] for row in json.loads(data)["comparison"]]
    assert len(backends) > 1 and all(backend in text for backend in backends)


def test_tuning_without_a_card_still_gives_the_report(diagnostics):
    output = diagnostics().report(tune=True)
    assert output["ui"]["text"][0].startswith("Nothing was timed") and output["result"][0] in output["ui"]["text"][0]


def test_an_unknown_value_leaves_a_gap_in_the_plot(plugin, columns_with):
    flight = {"samples": samples([100, 100, None, 100, 100]), "events": []}
    drawn = columns_with(flight, plugin.nodes.ui.plot.DEVICE_COLOURS[0])
    assert 200 in drawn and 625 not in drawn and 1000 in drawn


def test_a_lost_device_is_marked_at_its_time_however_many_events_there_are(plugin, columns_with):
    events = [{"seconds": 3 + index / 500, "type": "log", "text": "\u72b6\n" * 500} for index in range(500)]
    flight = {"samples": samples([0] * 5), "events": [{"seconds": 2, "type": "lost", "text": "lost"}, *events]}
    assert columns_with(flight, plugin.nodes.ui.plot.EVENT_COLOURS["lost"]).mean() == pytest.approx(625, abs=1)
