"""The shipped workflows and their thumbnails, as files and as a real ComfyUI serves them."""

import urllib.request

import pytest
from comfy_server import ROOT
from PIL import Image
from saved_workflows import KEEL, RELEASED, RELEASED_WIDGETS, downloads, read

TRIO = {"1_pytorch": "pytorch attention", "2_keel": "keel int8", "3_comfy_kitchen": "comfy kitchen attention"}
WORKFLOWS = sorted(path.stem for path in ROOT.glob("workflows/*.json"))
H3_WORKFLOWS = [name for name in WORKFLOWS if "h3" in name]
# Each with ComfyUI's own template for that model.
OTHER_MODELS = {"wan_text_to_video": "video_wan2_2_14B_t2v", "ltx2_image_to_video": "video_ltx2_3_flf2v"}


def nodes(workflow, node_type):
    return [node for node in workflow["nodes"] if node["type"] == node_type]


def values(workflow, node_type):
    (node,) = nodes(workflow, node_type)
    return node["widgets_values"]


def source(workflow, node, input_name):
    (link_id,) = (slot["link"] for slot in node["inputs"] if slot["name"] == input_name)
    (link,) = (link for link in workflow["links"] if link[0] == link_id)
    return next(each for each in workflow["nodes"] if each["id"] == link[1])


def model_chain(workflow, node):
    """The nodes that a model passes through on its way to `node`, from its loader on."""
    if not any(slot["name"] == "model" for slot in node["inputs"]):
        return []
    before = source(workflow, node, "model")
    return [*model_chain(workflow, before), before]


def test_no_other_folder_hides_the_workflows():
    """ComfyUI lists the templates in all of these folders, but serves only those in the first that exists."""
    names = ("example_workflows", "example", "examples", "workflow", "workflows")
    assert [name for name in names if (ROOT / name).exists()] == ["workflows"]


def test_the_trio_differs_only_in_the_attention_choice():
    workflows = [read(f"h3_lost_gpu_{arm}") for arm in TRIO]
    assert [values(each, KEEL).pop(0) for each in workflows] == list(TRIO.values())
    assert workflows[0] == workflows[1] == workflows[2]
    assert values(workflows[0], KEEL)[0] is False
    assert values(workflows[0], KEEL)[-3::2] == [0, "off"]  # Dense, and not streamed.
    assert any("Warning" in note["title"] for note in nodes(workflows[0], "MarkdownNote"))


@pytest.mark.parametrize("name", ["h3_lost_gpu_2_keel", "h3_everyday", "h3_fast"])
def test_the_reported_settings(name):
    workflow = read(name)
    assert values(workflow, "MiniMaxH3ImageToVideo")[1:] == [864, 480, 243]
    assert values(workflow, "BasicScheduler") == ["simple", 6, 1]
    assert values(workflow, "KSamplerSelect") == ["euler"]
    assert "8step" in values(workflow, "LoraLoaderModelOnly")[0]


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("h3_everyday", 0), ("h3_fast", 0.05), ("h3_50_seconds_720p", 0.05), *((name, 0) for name in OTHER_MODELS)],
)
def test_workflows_for_real_use_have_safe_defaults(name, tolerance):
    settings = {tuple(node["widgets_values"]) for node in nodes(read(name), KEEL)}
    assert settings == {("keel auto", True, 0, "", tolerance, 0.2, "auto")}
    assert not nodes(read(name), "KeelAttentionDiagnostics")


def test_fasth3_has_the_settings_that_v2_was_trained_for():
    workflow = read("fasth3")
    assert values(workflow, KEEL) == ["keel auto", True, 0, "", 0, 0.2, "auto", False, 0.2]
    assert values(workflow, "MiniMaxH3SigmaShift") == [10, 3] and values(workflow, "BasicScheduler")[1] == 8
    assert "fasth3_8step_v2" in values(workflow, "UNETLoader")[0]


@pytest.mark.parametrize("node_type", RELEASED_WIDGETS)
def test_the_released_workflows_values_keep_their_places_and_stay_valid(plugin, node_type):
    definition = plugin.NODE_CLASS_MAPPINGS[node_type].INPUT_TYPES()
    inputs = definition["required"] | definition.get("optional", {})
    widgets, released = [name for name in inputs if "default" in inputs[name][1]], RELEASED_WIDGETS[node_type].split()
    assert widgets[: len(released)] == released
    saved = [node for workflow in RELEASED.values() for node in nodes(workflow, node_type)]
    assert saved
    for node in saved:
        assert set(definition["required"]) <= {"model", *released[: len(node["widgets_values"])]}
        for name, value in zip(released, node["widgets_values"], strict=False):
            kind, limits = inputs[name]
            assert isinstance(kind, str) or value in kind
            assert limits.get("min", value) <= value <= limits.get("max", value)


@pytest.mark.parametrize("name", [*H3_WORKFLOWS, *OTHER_MODELS])
def test_every_model_has_a_link(name):
    workflow = read(name)
    notes = "".join(note["widgets_values"][0] for note in nodes(workflow, "MarkdownNote"))
    for loader in (node for node in workflow["nodes"] if "Loader" in node["type"]):
        (model,) = loader["properties"]["models"]
        assert model["name"] == loader["widgets_values"][0]
        assert model["url"].endswith(model["name"]) and model["url"] in notes


@pytest.mark.parametrize("name", H3_WORKFLOWS)
def test_the_video_vae_is_fp16(name):
    assert ["minimax_h3_video_vae_fp16.safetensors"] in [
        vae["widgets_values"] for vae in nodes(read(name), "VAELoader")
    ]


@pytest.mark.parametrize("name", [*H3_WORKFLOWS, *OTHER_MODELS])
def test_keel_is_the_last_patch_before_every_sampler(name):
    workflow = read(name)
    users = [node for node in workflow["nodes"] if node["type"] in ("BasicGuider", "CFGGuider", "KSamplerAdvanced")]
    chains = ([each["type"] for each in model_chain(workflow, node)] for node in users)
    assert {next(kind for kind in reversed(chain) if kind != "KeelAttentionCompare") for chain in chains} == {KEEL}


def test_the_comparisons_two_halves_differ_only_in_the_tolerance():
    workflow = read("h3_compare")
    (stitch,) = nodes(workflow, "ImageStitch")
    dense, sparse = (source(workflow, source(workflow, stitch, half), "samples") for half in ("image1", "image2"))
    for name in ("noise", "sampler", "sigmas", "latent_image"):
        assert source(workflow, dense, name) is source(workflow, sparse, name)
    left, right = (model_chain(workflow, source(workflow, each, "guider")) for each in (dense, sparse))
    assert left[:2] == right[:2] and left[3]["type"] == "KeelAttentionCompare"
    assert [
        pair for pair in zip(left[2]["widgets_values"], right[2]["widgets_values"], strict=True) if len({*pair}) > 1
    ] == [(0, 0.05)]


def test_wans_two_models_each_have_their_own_lora_and_steps():
    workflow = read("wan_text_to_video")
    first, second = nodes(workflow, "KSamplerAdvanced")
    for sampler, noise in ((first, "high_noise"), (second, "low_noise")):
        loader, lora, *_ = model_chain(workflow, sampler)
        assert noise in loader["widgets_values"][0] and noise in lora["widgets_values"][0]
    assert source(workflow, second, "latent_image") is first
    assert source(workflow, *nodes(workflow, "VAEDecode"), "samples") is second
    # add_noise, then steps, cfg, sampler, scheduler, first step, last step and return_with_leftover_noise.
    assert [[each["widgets_values"][0], *each["widgets_values"][3:]] for each in (first, second)] == [
        ["enable", 4, 1, "euler", "simple", 0, 2, "enable"],
        ["disable", 4, 1, "euler", "simple", 2, 4, "disable"],
    ]


@pytest.mark.parametrize(("name", "template"), OTHER_MODELS.items())
def test_the_model_files_are_those_of_comfyuis_own_template(server, name, template):
    assert downloads(read(name)) == downloads(server.get(f"/templates/{template}.json"))


@pytest.mark.parametrize("name", WORKFLOWS)
def test_every_link_fits_the_servers_node_definitions(server, name):
    workflow, definitions = read(name), server.get("/object_info")
    for node in (node for node in workflow["nodes"] if node["type"] != "MarkdownNote"):
        definition = definitions[node["type"]]
        inputs = definition["input"]["required"] | definition["input"].get("optional", {})
        assert [slot["type"] for slot in node["outputs"]] == definition["output"]
        assert [slot["type"] for slot in node["inputs"]] == [inputs[slot["name"]][0] for slot in node["inputs"]]


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_workflow_has_a_thumbnail_and_is_documented(name):
    """The frontend asks for <name>.jpg and nothing else, and shows it in a square."""
    path = ROOT / "workflows" / f"{name}.jpg"
    with Image.open(path) as image:
        assert (image.format, image.width) == ("JPEG", image.height)
    assert path.stat().st_size < 50_000
    assert f"`{name}`" in (ROOT / "docs" / "nodes.md").read_text(encoding="utf-8")


def test_the_server_gives_each_thumbnail_where_the_frontend_asks(server):
    for name in WORKFLOWS:
        with urllib.request.urlopen(f"{server.url}/api/workflow_templates/ComfyUI-Keel/{name}.jpg") as response:
            assert response.headers["Content-Type"] == "image/jpeg"
            assert response.read() == (ROOT / "workflows" / f"{name}.jpg").read_bytes()


def test_the_stress_workflow_spans_the_boundary_and_holds_no_load_unasked():
    stress = nodes(read("stress_no_download"), "KeelAttentionStress")
    active = [node["widgets_values"] for node in stress if node["mode"] == 0]
    assert {tuple(inputs[-2:]) for inputs in active} == {(299_520, 0), (299_521, 0)}
    assert [node["widgets_values"][-1] for node in stress if node["mode"] != 0] == [120]


def test_the_long_workflow_decodes_only_what_it_has_saved():
    workflow = read("h3_50_seconds_720p")
    types = {node["id"]: node["type"] for node in workflow["nodes"]}

    def sources(node_type):
        return [types[link[1]] for link in workflow["links"] if types[link[3]] == node_type and link[5] == "LATENT"]

    assert sources("VAEDecode") == sources("VAEDecodeAudio") == ["LTXVConcatAVLatent"]
    assert sources("LTXVConcatAVLatent") == ["SaveLatent"] * 2
    assert sources("SaveLatent") == ["LTXVSeparateAVLatent"] * 2
