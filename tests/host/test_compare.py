"""Compare Attention, on a model that is one attention call, and through a real ComfyUI on its H3."""

import random
import re
import threading
import time
from types import SimpleNamespace

import hosting
import pytest
import torch
from comfy_server import node, tiny_h3_graph, with_later_node
from PIL import Image

COMPARE = "KeelAttentionCompare"
SHORT, LONG = (4, 8, 8), (4, 32, 32)  # A call of 4,096 rows can be sparse.
AUDIO = torch.Size((1, 2, 64))
RAN = "Compared at"


class Render:
    """Samples with Euler steps, and noise from the global generator. The model adds some too."""

    def __init__(self, plugin, host):
        self.plugin, self.host, self.calls, self.within = plugin, host, [], lambda _call: None
        self.model = hosting.new_model()
        self.model.model.diffusion_model = torch.nn.Identity()
        self.model.model.model_sampling = SimpleNamespace(percent_to_sigma=lambda share: 1 - share)
        self.model.model.latent_format = SimpleNamespace(latent_rgb_factors=None)

    def patched(self, tolerances="0.2", steps=3, attention="keel int8", **inputs):
        nodes, model = self.plugin.NODE_CLASS_MAPPINGS, self.model
        if attention:
            (model,) = nodes["KeelModelAttentionBackend"]().patch(model, attention, node_id="7", **inputs)
        return model if tolerances is None else nodes[COMPARE]().patch(model, tolerances, steps, "8")[0]

    def _network(self, rows, options):
        for block in range(2):
            if patch := options.get("patches_replace", {}).get("dit", {}).get(("double_block", block)):
                patch({}, {"original_block": lambda _arguments: None})
            if block == 0:
                attended = self.host.attention_pytorch(rows, rows, rows, 1, transformer_options=options)
        return attended + torch.rand(()) + random.random()

    def _apply_model(self, x, t, _concat, _text, control, options, latent_shapes):
        from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers

        control["input"].pop()
        call = SimpleNamespace(step=self.step, extra="keel_trial" in options, prediction=None)
        network = WrapperExecutor.new_class_executor(
            self._network, self.model.model, get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
        )
        rows = network.execute(x[..., : -AUDIO.numel()].view(1, 64, -1).mT.contiguous(), options)
        call.prediction = torch.cat([rows.mT.reshape(1, 1, -1), rows[:, :2].reshape(1, 1, -1)], -1)
        self.calls.append(call)
        self.within(call)
        return call.prediction

    def __call__(self, model, size=SHORT, steps=6, first_sigma=1.0, evaluations=1, mask=None, **model_options):
        from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers

        kinds = (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
        wrappers = {kind: {"others": model.get_all_wrappers(kind)} for kind in kinds}
        wrappers[WrappersMP.DIFFUSION_MODEL] |= model_options.pop("wrappers", {})
        sigmas, shapes = torch.linspace(first_sigma, 0, steps + 1), [torch.Size((1, 64, *size)), AUDIO]
        options = model.model_options["transformer_options"] | {"wrappers": wrappers, "sample_sigmas": sigmas}

        def sampler(*_arguments):
            torch.manual_seed(0), random.seed(0)
            video = torch.randn(16, 64)[torch.randint(16, (shapes[0][2:].numel(),))]  # Like rows attend to each other.
            x = torch.cat([(video + 0.3 * torch.randn_like(video)).T.flatten(), torch.zeros(AUDIO.numel())])[None, None]
            for self.step, sigma in enumerate(sigmas[:-1, None]):
                for _ in range(evaluations):
                    evaluate = WrapperExecutor.new_class_executor(
                        self._apply_model, model.model, get_all_wrappers(WrappersMP.APPLY_MODEL, options)
                    )
                    given = (None, None, {"input": [0]}, options | {"sigmas": sigma})
                    x = x.lerp(evaluate.execute(x, sigma, *given, latent_shapes=shapes), 0.02) + torch.rand(()) / 100
            return x

        def run():
            executor = WrapperExecutor.new_class_executor(sampler, model, model.get_all_wrappers("sampler_sample"))
            extra_args = {"model_options": {"transformer_options": options, **model_options}}
            return executor.execute(SimpleNamespace(model_patcher=model), sigmas, extra_args, None, None, None, mask)

        self.calls.clear()
        with hosting.prompt({"7": "KeelModelAttentionBackend", "8": COMPARE}):
            return hosting.sample(model, run) if model.get_wrappers("outer_sample", "keel") else run()

    def extra_steps(self):
        return [call.step for call in self.calls if call.extra]


@pytest.fixture
def pictures(plugin, monkeypatch):
    drawn = []
    monkeypatch.setattr(plugin.nodes.compare.comparison.Comparison, "_show", lambda _, picture: drawn.append(picture))
    return drawn


@pytest.fixture
def render(plugin, host, shown, pictures):
    return Render(plugin, host)


def table(text):
    """The cells of each row, by its setting."""
    lines = next(part for part in text.split("\n\n") if part.startswith("Setting")).splitlines()[1:]
    return {name: cells for name, *cells in (re.split(" {2,}", line) for line in lines)}


def number(cell):
    return float(re.match(r"[\d.]+", cell)[0])


def distance(found, exact):
    return 100 * float((found - exact).norm() / exact.norm())


def test_the_distances_are_those_of_each_settings_prediction(render, shown, pictures):
    render(render.patched(steps=1), LONG, steps=2, first_sigma=0.5)
    exact, *others = (call.prediction.flatten() for call in render.calls if call.extra)
    rows = table(shown["8"])
    assert list(rows) == ["Exact", "Dense INT8", "Sparse 0.2"] and number(rows["Sparse 0.2"][2]) < 50
    for found, (*_, video, audio, worst) in zip(others, list(rows.values())[1:], strict=True):
        frames = [distance(*(x[:-128].view(64, 4, -1)[:, frame] for x in (found, exact))) for frame in range(4)]
        expected = [distance(found[:-128], exact[:-128]), distance(found[-128:], exact[-128:]), max(frames)]
        assert list(map(number, (video, audio, worst))) == pytest.approx(expected, rel=0.06, abs=0.006)
        assert worst.endswith(f"(#{frames.index(max(frames)) + 1})")
    assert 0 < number(rows["Dense INT8"][3]) < number(rows["Sparse 0.2"][3]) and len(pictures) == 1


@pytest.mark.oldest_torch
@pytest.mark.parametrize(
    ("attention", "first_sigma", "steps"),
    [("keel int8", 1, [2, 4, 5]), ("pytorch attention", 0.5, [0, 2, 5]), (None, 1, [2, 4, 5])],
)
def test_the_render_keeps_its_bits_and_the_announced_steps_are_taken(render, shown, attention, first_sigma, steps):
    expected = render(render.patched(None, attention=attention), first_sigma=first_sigma)
    texts = []
    render.within = lambda _call: texts.append(shown["8"])
    assert torch.equal(render(render.patched(attention=attention), first_sigma=first_sigma), expected)
    assert render.extra_steps() == sorted(3 * steps)
    assert f"takes 9 extra steps: 3 settings at steps {', '.join(str(step + 1) for step in steps)} of 6" in texts[0]
    assert shown["8"].startswith(RAN) and "Sparse 0.2 saves nothing: no call ran sparse" in shown["8"]


@pytest.mark.parametrize(
    ("sparse_seconds", "verdict"), [(1, "takes 21% less"), (1.75, "saves little on this clip: 5%")]
)
def test_a_steps_time_has_all_its_evaluations_and_no_warm_up_and_the_total_has_the_first_steps(
    render, shown, monkeypatch, plugin, sparse_seconds, verdict
):
    clock, met, attention = [1.0], set(), plugin.nodes.attention
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(attention.tally.Tally, "sparsity", lambda _tally: (0.5, 0.1))

    def decide(policy, call, real=attention.policy.Policy.decide):
        seconds = 4 if policy.choice.backend == "pytorch" else sparse_seconds if policy.sparse_tolerance else 2
        clock[0] += seconds + 100 * (seconds != 2 and seconds not in met)
        met.add(seconds)
        return real(policy, call)

    monkeypatch.setattr(attention.policy.Policy, "decide", decide)
    render(render.patched(exact_first_steps=0.1, dense_first_steps=0.5), evaluations=2)
    times = [list(map(number, cells[:2])) for cells in table(shown["8"]).values()]
    assert times == [[8, 48], [4, 8 + 5 * 4], [2 * sparse_seconds, 8 + 2 * 4 + 3 * 2 * sparse_seconds]]
    assert f"Sparse 0.2 {verdict}" in shown["8"] and "with 1 exact and 2 dense first step(s)" in shown["8"]
    assert "of the 24 s of sampling" in shown["7"]


def test_what_the_samplers_mask_discards_is_not_counted(render, shown):
    def spoil(call):
        call.prediction[..., :-128].view(64, 4, -1)[:, 3] += call.extra * len(render.calls)

    render.within, mask = spoil, torch.ones(1, 1, 64 * 256 + 128)
    render(render.patched("", 1))
    assert number(table(shown["8"])["Dense INT8"][-1]) > 10 and "(#4)" in shown["8"]
    mask[..., :-128].view(64, 4, -1)[:, 3] = 0
    render(render.patched("", 1), mask=mask)
    assert number(table(shown["8"])["Dense INT8"][-1]) < 3


def test_comfyuis_step_cache_sees_only_the_renders_evaluations(render, shown):
    seen = []

    def cache(executor, rows, options):
        seen.append(render.step)
        return executor(rows, options)

    cache.__module__ = "/ComfyUI/comfy_extras/nodes_easycache"
    render(render.patched(), wrappers={"easycache": [cache]})
    assert seen == list(range(6)) and shown["8"].startswith(RAN)


def plugins_code(*arguments):
    return arguments[0](*arguments[1:]) if callable(arguments[0]) else None


plugins_code.__module__ = "/ComfyUI/custom_nodes/TeaCache.nodes"
PATCHED = "a node of TeaCache has patched the model"
OBSTACLES = {
    "wrapper": (lambda model: model.add_wrapper_with_key("diffusion_model", "cache", plugins_code), PATCHED),
    "block": (lambda model: model.set_model_patch_replace(plugins_code, "dit", "double_block", 0), PATCHED),
    "object": (lambda model: model.add_object_patch("diffusion_model.forward", plugins_code), PATCHED),
    "method": (lambda model: vars(model.model.diffusion_model).update(forward_orig=plugins_code), PATCHED),
    "hook": (lambda model: model.model.diffusion_model.register_forward_hook(plugins_code), PATCHED),
    "function": (lambda model: model.model_options.update(model_function_wrapper=plugins_code), PATCHED),
    "compiled": (lambda model: model.model_options.update(torch_compile_kwargs={}), "the model is compiled"),
    "gpus": (lambda model: model.model_options.update(multigpu_clones={}), "several GPUs"),
    "sparse": (lambda model: model.add_callback_with_key("on_prepare_state", "block_sparse_attention", id), "sparse"),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_it_says_what_it_cannot_run_beside(render, shown, name):
    (add, cause), model = OBSTACLES[name], render.patched(attention=None)
    add(model)
    render(model, **{key: value for key, value in model.model_options.items() if key != "transformer_options"})
    assert not render.extra_steps() and shown["8"].startswith("The render goes on without the comparison")
    assert cause in shown["8"] and "extra steps:" not in shown["8"]


def test_safe_mode_stops_the_comparison_unless_it_is_off_for_keels_own_kernels(render, shown, plugin, monkeypatch):
    monkeypatch.setattr(plugin.nodes.attention.policy.Policy, "holds_back_int8", lambda policy, _gpu: policy.safe_mode)
    for inputs in ({}, {"attention": None}, {"attention": "pytorch attention", "safe_mode": False}):
        render(render.patched(**inputs))
        assert not render.extra_steps() and "safe mode keeps INT8 attention off this card" in shown["8"]
    render(render.patched(safe_mode=False))
    assert render.extra_steps()


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (torch.OutOfMemoryError(), "it does not fit"),
        (RuntimeError("VRAM grow failed"), "it does not fit"),
        (KeyError("x"), "it raised KeyError('x')"),
        (None, "its prediction is not finite"),
    ],
)
@pytest.mark.parametrize(("failing", "setting"), [(1, "Exact"), (6, "Sparse 0.2")])
def test_a_setting_that_fails_is_skipped_and_named(render, shown, error, cause, failing, setting):
    def fail(call):
        if call.extra and len(render.extra_steps()) == failing:
            call.prediction.fill_(torch.nan)
            if error:
                raise error

    expected, render.within = render(render.patched(None)), fail
    render.model.model.diffusion_model._v_signature = "of a weight whose LoRA may not be merged"
    assert torch.equal(render(render.patched()), expected)
    assert f"{setting} was skipped: {cause}" in shown["8"] and len(table(shown["8"])) == 2
    assert (render.model.model.diffusion_model._v_signature is None) == bool(error)


@pytest.fixture
def plans(render, comfy, monkeypatch):
    """Plays the model compiler: each evaluation that runs under it joins the thread's plan."""
    held, recorded = {}, []
    monkeypatch.setattr(comfy.model_prefetch, "MALLOC_GRAPHS", held, raising=False)
    monkeypatch.setattr(comfy.model_prefetch, "cleanup_prefetch_queues", held.clear)
    monkeypatch.setattr(comfy.cli_args.args, "disable_comfy_compiler", False, raising=False)

    def record(call):
        assert not (call.extra and held)
        if not comfy.cli_args.args.disable_comfy_compiler:
            held.setdefault(threading.get_ident(), SimpleNamespace(physical_bytes=9e9, _comfy_active=False))
            recorded.append(call.extra)

    render.within = record
    return recorded


@pytest.mark.parametrize("free", [10e9, 9e9])
def test_extra_steps_stay_out_of_the_compilers_plan_and_are_not_tried_without_room(
    render, plans, shown, monkeypatch, free
):
    monkeypatch.setattr(type(render.model), "get_free_memory", lambda *_: free)
    render(render.patched())
    assert plans == [False] * 6 and len(render.extra_steps()) == 9 * (free > 9e9)
    assert ("Step 3 was not compared: an extra step needs about 9.3 GB" in shown["8"]) == (free == 9e9)


def test_a_refused_allocation_is_not_survived_while_there_is_a_plan(render, plans, comfy):
    def refuse(call):
        if call.extra:
            comfy.model_prefetch.MALLOC_GRAPHS[threading.get_ident()] = SimpleNamespace()
            raise torch.OutOfMemoryError

    render.within = refuse
    with pytest.raises(torch.OutOfMemoryError):
        render(render.patched())


def test_cancel_stops_the_extra_steps_and_keeps_the_complete_ones(render, shown, comfy, pictures):
    render.within = lambda _call: comfy.model_management.interrupt_current_processing(len(render.extra_steps()) == 4)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        render(render.patched())
    assert len(render.extra_steps()) == 4 and len(pictures) == 1
    assert shown["8"].startswith("Sampling was cancelled.\n\nCompared at step 3 of 6") and "Now" not in shown["8"]


def test_a_full_disk_does_not_cost_the_render(render, shown, plugin, monkeypatch):
    def full(*_arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(plugin.nodes.compare.comparison.Comparison, "_show", full)
    assert render(render.patched()).isfinite().all()
    assert shown["8"].startswith(RAN) and "The picture was not saved: No space left on device." in shown["8"]


@pytest.mark.parametrize("text", ["0.1, 0.05", " 5%;10 % ", ".05\n0.10\uff0c0.1,", "\u00a00.05\t.1"])
def test_tolerances_as_users_type_them(plugin, text):
    assert plugin.nodes.compare_node.parse_tolerances(text) == [0.05, 0.1]


@pytest.mark.parametrize("text", ["5", "1", "0", "0,05", "-0.1", "nan", "9" * 100_000, ".1 .2 .3 .4 .5 .6 .7"], ids=len)
def test_bad_tolerances_are_refused_when_queued(plugin, text):
    assert plugin.NODE_CLASS_MAPPINGS[COMPARE].VALIDATE_INPUTS(text).startswith("tolerances ")


@pytest.mark.parametrize("low_memory", ["off", "on"])
def test_on_a_real_server_beside_easycache(server, low_memory):
    graph = tiny_h3_graph("keel int8", seed=22, steps=5, low_memory=low_memory)
    del graph["report"]
    graph["sampler"]["inputs"] |= {"sampler_name": "euler_ancestral", "cfg": 2.0}
    cache = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
    plain = server.run(with_later_node(graph, "EasyCache", **cache))
    graph["compare"] = node(COMPARE, model=["later", 0], tolerances="0.05", steps=2)
    graph["sampler"]["inputs"]["model"] = ["compare", 0]
    run = server.run(graph)
    assert run.ending == "success" and run.outputs["video"] == plain.outputs["video"]
    assert len(set(re.findall(r"EasyCache - skipped ([1-9])/5", server.console())[-2:])) == 1
    assert ("streamed" in run.status["keel"]) == (low_memory == "on") and "whole, as" not in run.status["keel"]

    text, (picture,) = run.status["compare"], run.outputs["compare"]["images"]
    assert text.startswith("Compared at steps 2, 5 of 5") and "if the step cache skipped none" in text
    assert all(0 < number(cell) < 5 for cell in table(text)["Dense INT8"][3:])
    with Image.open(server.folder / "output" / "keel" / picture["filename"]) as image:
        assert image.width == 1200 and f"output/keel/{picture['filename']}" in text
    assert server.run(graph).status["compare"].endswith(text)  # All is cached.


def test_a_real_server_records_a_comparison_with_no_attention_node(server):
    graph = tiny_h3_graph("keel auto", seed=23)
    graph["keel"] = node(COMPARE, model=["model", 0], tolerances="0.05", steps=1)
    graph["report"] = node("FlightEvents", after=["sampler", 0])
    run = server.run(graph)
    assert run.ending == "success" and "bypassed" not in "".join(run.status.values())
    assert "Dense INT8: Calls with 100% of the work stayed on PyTorch" in run.status["keel"]
    assert "attention" in {event["type"] for event in run.outputs["report"]["events"]}
