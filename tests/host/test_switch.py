"""The switch that turns Keel on for every model."""

import copy
import json
from types import SimpleNamespace

import pytest
from comfy_server import node
from hosting import prompt

GRAPH = {
    "4:1": node("Checkpoint", name="a"),
    "2": node("Lora", model=["4:1", 1], clip=["4:1", 0]),
    "3": node("KSampler", model=["2", 0], size=[512, 512]),
    "5": node("KSampler", model=["4:1", 1]),
}
ADDED = "keel-switch-4.1-1"
DEFAULTS = {"attention": "keel auto", "safe_mode": True, "sparse_tolerance": 0, "low_memory": "auto"}
KEEL = "KeelModelAttentionBackend"


@pytest.fixture
def settings(comfy, tmp_path, monkeypatch):
    for variable in ("KEEL_EVERY_MODEL", "KEEL_SPARSE_TOLERANCE", "KEEL_LOW_MEMORY"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("folder_paths.get_user_directory", lambda: str(tmp_path))
    (tmp_path / "default").mkdir()
    return tmp_path / "default" / "comfy.settings.json"


@pytest.fixture
def queue(plugin, node_classes, settings, monkeypatch):
    """What becomes of a prompt when the switch is on."""
    outputs = {"Checkpoint": ("CLIP", "MODEL"), "Lora": ("MODEL",), "KSampler": ("LATENT",), "Switch": ("*",)}
    node_classes.update({name: SimpleNamespace(RETURN_TYPES=its) for name, its in outputs.items()})
    node_classes.update(plugin.NODE_CLASS_MAPPINGS)
    monkeypatch.setenv("KEEL_EVERY_MODEL", "1")

    def run(graph, workflow=None):
        request = {"prompt": graph, "extra_data": {"extra_pnginfo": {"workflow": workflow}}}
        return plugin.nodes.host.switch.on_prompt(request)["prompt"]

    return run


@pytest.mark.parametrize(
    ("variable", "saved", "on"),
    [
        (None, None, False),
        (None, b"{damaged", False),
        (None, b"[]", False),
        (None, b'{"Keel.EveryModel": false}', False),
        (None, b'{"Keel.EveryModel": true}', True),
        (None, '{\r\n"Keel.EveryModel": true}'.encode("utf-8-sig"), True),
        ("0", b'{"Keel.EveryModel": true}', False),
        ("", b'{"Keel.EveryModel": true}', True),
        ("1 ", None, True),  # As `set KEEL_EVERY_MODEL=1 && run.bat` gives it.
        ('"True"', None, True),
        ("maybe", None, False),
    ],
)
def test_the_variable_outranks_the_setting(plugin, settings, monkeypatch, caplog, variable, saved, on):
    if variable is not None:
        monkeypatch.setenv("KEEL_EVERY_MODEL", variable)
    if saved:
        settings.write_bytes(saved)
    assert plugin.nodes.host.switch.is_on() == on
    assert ("must be 1 or 0" in caplog.text) == (variable == "maybe")


def test_one_node_goes_behind_each_loader(queue):
    expected = copy.deepcopy(GRAPH)
    expected["2"]["inputs"]["model"] = expected["5"]["inputs"]["model"] = [ADDED, 0]
    expected[ADDED] = node("KeelModelAttentionBackend", model=["4:1", 1], **DEFAULTS)
    assert queue(GRAPH) == expected
    assert queue(json.loads(json.dumps(expected))) == expected  # As a saved image's prompt is queued again.


@pytest.mark.parametrize(
    ("variables", "saved", "tolerance", "low_memory", "complaint"),
    [
        ({}, {"Keel.SparseTolerance": 0.05, "Keel.LowMemory": "on"}, 0.05, "on", ""),
        ({"KEEL_SPARSE_TOLERANCE": "0", "KEEL_LOW_MEMORY": "0"}, {"Keel.SparseTolerance": 0.1}, 0, "off", ""),
        ({"KEEL_SPARSE_TOLERANCE": '".1" ', "KEEL_LOW_MEMORY": "On "}, {}, 0.1, "on", ""),
        *(({"KEEL_SPARSE_TOLERANCE": bad}, {}, 0, "auto", "0.05 for 5%") for bad in ("5", "5%", "0,05", "nan", "-1")),
        ({"KEEL_LOW_MEMORY": "max"}, {}, 0, "auto", "KEEL_LOW_MEMORY must be auto, on or off, not 'max'"),
        ({}, {"Keel.SparseTolerance": None}, 0, "auto", "Keel.SparseTolerance must be"),
    ],
)
def test_the_added_node_takes_the_settings(
    queue, settings, monkeypatch, caplog, variables, saved, tolerance, low_memory, complaint
):
    settings.write_text(json.dumps(saved))
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    inputs = queue(GRAPH)[ADDED]["inputs"]
    assert (inputs["sparse_tolerance"], inputs["low_memory"]) == (tolerance, low_memory)
    assert complaint in caplog.text and bool(caplog.text) == bool(complaint)


def added_to(prompt):
    return sorted(each["inputs"]["model"][0] for key, each in prompt.items() if key.startswith("keel-switch"))


def test_a_patch_behind_a_switch_node_is_no_loader(queue):
    graph = GRAPH | {"6": node("Switch", a=["2", 0], b=["4:1", 1]), "7": node("Lora", model=["6", 0])}
    assert added_to(queue(graph | {"8": node("KSampler", model=["7", 0])})) == ["4:1"]


def saved_graph(types, *links, **more):
    """A graph as the browser saves it. Each link is its origin, its target and that input's name."""
    nodes = [
        {
            "id": key,
            "type": kind,
            "widgets_values": ["a name"],
            "inputs": [{"name": name, "link": index} for index, (_, to, name) in enumerate(links) if to == key],
        }
        for key, kind in types.items()
    ]
    return {"nodes": nodes, "links": [[i, link[0], 0, link[1], 0, "MODEL"] for i, link in enumerate(links)], **more}


def with_subgraph(types, *links):
    """Node 9 is a subgraph in the path from loader 1 to sampler 3."""
    inner = saved_graph(types, *links, id="inner", inputs=[{"name": "given"}])
    fields = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")
    inner["links"] = [dict(zip(fields, link, strict=True)) for link in inner["links"]]
    return {"definitions": {"subgraphs": [inner]}}


TWO_MODELS = {
    **{key: node("Checkpoint", name=f"model {key}.safetensors") for key in ("1", "2")},
    **{key: node("KSampler", model=[loader, 1]) for key, loader in (("3", "1"), ("4", "2"))},
}


@pytest.mark.parametrize(
    ("workflow", "added"),
    [
        (saved_graph({7: KEEL, 3: "KSampler"}, (1, 7, "model"), (7, 3, "model")), ["2"]),
        (saved_graph({7: KEEL, 8: "Reroute", 3: "KSampler"}, (7, 8, ""), (8, 3, "model")), ["2"]),
        (saved_graph({7: KEEL, 8: "SetNode", 9: "GetNode", 4: "KSampler"}, (7, 8, "x"), (9, 4, "model")), ["1"]),
        (
            saved_graph({9: "inner", 3: "KSampler"}, (1, 9, "given"), (9, 3, "model"))
            | with_subgraph({7: KEEL}, (-10, 7, "model"), (7, -20, "")),
            ["2"],
        ),
        (
            saved_graph({7: KEEL, 9: "inner", 3: "KSampler"}, (7, 9, "given"), (9, 3, "model"))
            | with_subgraph({}, (-10, -20, "")),
            ["2"],
        ),
        (saved_graph({7: KEEL, 8: "KSampler"}, (1, 7, "model"), (7, 8, "model")), ["1", "2"]),  # A bypassed stage.
        (saved_graph({7: "Lora", 3: "KSampler"}, (1, 7, "model"), (7, 3, "model")), ["1", "2"]),
        (saved_graph({7: KEEL, 8: "Reroute"}, (7, 8, ""), (8, 7, "model")), ["1", "2"]),
        (saved_graph({9: "inner"}) | with_subgraph({9: "inner"}), ["1", "2"]),
        *((bad, ["1", "2"]) for bad in ("text", [], {"nodes": [1]}, {"nodes": [], "links": [[1]]})),
    ],
)
def test_a_bypassed_attention_node_turns_keel_off_for_its_model(plugin, queue, workflow, added):
    queued = queue(TWO_MODELS, workflow)
    assert added_to(queued) == added
    spared = [plugin.nodes.host.switch.spared(queued[sampler], queued.get) for sampler in ("3", "4")]
    assert spared == [loader not in added for loader in ("1", "2")]


def test_a_text_is_labelled_by_its_model_and_its_samplers(plugin, queue):
    graph = TWO_MODELS | {
        "5": node("Lora", model=["1", 1]),
        "6": node(KEEL, model=["5", 0]) | {"_meta": {"title": "Mine"}},
        "7": node("KSampler", model=["6", 0]) | {"_meta": {"title": "Upscale"}},
        "8": node("KSampler", model=["5", 0]),
    }
    assert [plugin.nodes.ui.status_text.label(key, queue(graph)) for key in ("keel-switch-1-1", "6", "7")] == [
        "model 1.safetensors in KSampler #3, KSampler #8, by Keel's settings",
        "model 1.safetensors in Upscale #7, by Mine #6",
        "Upscale #7",
    ]


def test_switched_off_it_changes_nothing(queue, monkeypatch):
    monkeypatch.delenv("KEEL_EVERY_MODEL")
    assert queue(GRAPH) is GRAPH


@pytest.mark.parametrize(
    "graph",
    [
        None,
        {"1": "text"},
        {"1": {"inputs": {}}},
        {"1": node("Missing"), "2": node("KSampler", model=["1", 0], other=["gone", 0])},
        {"1": node("Checkpoint"), "2": node("KSampler", model=["1", 9])},
    ],
)
def test_a_faulty_prompt_is_left_for_comfyui_to_refuse(queue, graph):
    assert queue(graph) == graph


def test_a_loader_that_chose_its_attention_or_has_its_own_kind_of_model_is_left_alone(plugin, host, model):
    patch = plugin.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"]().patch
    assert patch(model, node_id=ADDED)[0] is not model
    model.set_model_optimized_attention(host.attention_pytorch)
    for given in (model, object()):
        assert patch(given, node_id=ADDED)[0] is given


@pytest.mark.parametrize(("node_type", "recorded"), [("KSampler", True), ("KeelAttentionDiagnostics", False)])
def test_every_prompt_that_samples_is_recorded(queue, shown, node_type, recorded):
    from keel_attention import safety

    with prompt(queue({"1": node(node_type)})):
        assert any(safety.home().glob("markers/*.json")) == recorded


def test_no_text_or_alert_holds_the_users_folder(plugin, shown, monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "somebody"))
    status_text, python = plugin.nodes.ui.status_text, tmp_path / "somebody" / "python.exe"
    with prompt():
        status_text.alert(f"Run {python} keel.py analyze")
        status_text.show("7", [f"Run {python} keel.py report"])
        (entry,) = status_text.server().prompt_queue.currently_running.values()
        assert entry[3]["keel_status"]["7"].count("python.exe") == 2
        assert "somebody" not in json.dumps([entry, shown])
