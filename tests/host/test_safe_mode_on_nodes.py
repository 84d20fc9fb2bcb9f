"""Safe mode as the nodes' user meets it, on the fake driver."""

import sys
import textwrap
from pathlib import Path

import pytest
from comfy_server import ComfyServer, tiny_h3_graph

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "fakes"))
from fake_gpu import FakeGpu, card

START = f"sys.path.insert(0, {str(Path(__file__).parent)!a})\nfrom on_a_fake_card import *\n"


@pytest.fixture
def gpu(tmp_path):
    return FakeGpu(tmp_path)


def comfyui(gpu, script):
    return gpu.run(START + textwrap.dedent(script))


def test_a_render_waits_for_the_self_test_and_obeys_its_refusal_unless_safe_mode_is_off(gpu):
    gpu.fit(card(faults={"*": "wrong"}))
    script = """
        plugin.nodes.attention.adapter.keel_attention.attend = lambda q, *_, **__: (attend(), q)[1]
        with self_tests._one_child:  # Holds the next test back until the bar has been drawn.
            safety.reset()
            import threading
            waiting = threading.Thread(target=lambda: say(render("keel int8")))
            waiting.start()
            while not progress:
                time.sleep(0.01)
        waiting.join()
        say(progress[0])
        say([render("keel int8", safe_mode) for safe_mode in (False, True)])
    """
    status, (_done, total), (forced, guarded) = comfyui(gpu, script)
    assert "stayed on PyTorch" in status and "self-test" in status and total > 0
    assert "100% on dense INT8" in forced and "Run anyway" in forced
    assert "100% on PyTorch" in guarded and "Run anyway" not in guarded


def test_cancel_ends_the_wait_for_a_self_test_that_hangs(gpu):
    gpu.fit(card(faults={"*": "hang"}))
    script = """
        comfy.model_management.interrupt_current_processing(True)
        try:
            render("keel int8")
        except comfy.model_management.InterruptProcessingException:
            say("cancelled")
    """
    assert comfyui(gpu, script) == ["cancelled"]


def test_a_card_lost_under_comfy_kitchen_stays_on_pytorch_until_the_incident_is_lifted(gpu):
    comfyui(gpu, 'diagnostics(); render("comfy kitchen attention", then=lambda: os._exit(0))')
    gpu.reboot()
    script = """
        assert diagnostics(compare_backends=True, tune=True).startswith("Nothing was timed: safe mode")
        for safe_mode in (True, True, False):
            say([render("comfy kitchen attention", safe_mode), len(kitchen_calls)])
        diagnostics(lift_incident=True)
        say([render("comfy kitchen attention"), len(kitchen_calls)])
    """
    statuses, kitchen_calls = zip(*comfyui(gpu, script), strict=True)
    assert kitchen_calls == (0, 0, 1, 2)
    assert all("comfy kitchen" in text and "reset" in text and "100% on PyTorch" in text for text in statuses[:2])
    assert "safe_mode is off" in statuses[2]
    assert statuses[3].startswith("Attention ran 100% on comfy kitchen.")


def test_a_real_server_remembers_a_loss_during_text_encoding_on_a_second_queue(gpu, comfyui_path):
    aimdo = "src/model-vbar.c:130:ERROR:VRAM Allocation failed (non OOM)"
    with ComfyServer(comfyui_path, gpu.folder, environment=gpu.env) as server:
        assert server.run(tiny_h3_graph("keel int8")).ending == "success"
        gpu.make("faulted")
        run = server.run(tiny_h3_graph("keel int8", text=f"{aimdo}\nraise CUDA error: unknown error"))
    assert "keel" in run.cached and run.ending.startswith("error")
    report = gpu.cli("report").stdout
    assert "TinyTextEncoder #text" in report
    assert gpu.device()["verdict"]["state"] != "safe_mode"
