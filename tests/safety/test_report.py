from fake_gpu import card


def test_the_probe_reports_what_the_card_does_and_unknown_for_the_rest(gpu):
    device = gpu.device()
    expected = {
        "capability": "sm_120",
        "driver_model": "WDDM",
        "watchdog": True,
        "power_min_w": 150,
        "pcie_replays": None,
    }
    assert {key: device[key] for key in expected} == expected
    text = gpu.cli("report").stdout
    assert text.startswith("GPU 0 (NVIDIA GeForce RTX 5060 Ti): Ready")
    assert device["size_rule"]["summary"] in text
    assert all(part in text for part in ("range 150 W to 198 W", "replays unknown", "power cap", "610.88"))


def test_a_card_that_reports_nothing_is_unknown_and_not_lost(gpu):
    gpu.make("mute")
    gpu.run("safety.begin_prompt(); attend(); safety.end_prompt()")
    device = gpu.device()
    assert (device["power_w"], device["power_limit_w"], device["verdict"]["state"]) == (None, None, "ready")


def test_an_old_card_does_not_disable_a_good_one(gpu):
    gpu.fit(card(), card("NVIDIA GeForce GTX 1080", 61))
    assert gpu.cli("selftest", "--device", 1).returncode == 1
    assert [gpu.device(index)["verdict"]["state"] for index in (0, 1)] == ["ready", "unsupported"]
    assert gpu.launches() == set()


def test_a_driver_that_is_too_old_is_told_the_version_it_needs(gpu):
    gpu.fit(card(), driver="560.94", cuda=12060)
    verdict = gpu.device()["verdict"]
    assert verdict["state"] == "unsupported" and "580" in verdict["text"]


def test_no_gpu_is_an_ordinary_answer(untested):
    untested.fit(init_error=100)
    result = untested.cli("report")
    assert result.returncode == 0 and result.stdout.startswith("No NVIDIA GPU")
    assert untested.run("safety.start_self_tests(); safety.begin_prompt(); say(safety.notices())") == [[]]


def test_a_shell_sees_what_the_last_render_used(gpu):
    gpu.run("""
        safety.begin_prompt(); attend(); attend()
        gate.note_call(0, "pytorch", None, (1, 8, 77, 512), 0, "head size 512")
        safety.begin_prompt()
    """)
    usage = gpu.json("report")["last_render"]
    assert (usage["calls"], usage["fallbacks"]) == ({"int8": 2, "pytorch": 1}, {"head size 512": 1})
    assert "peak scratch 1.0 MB" in gpu.cli("report").stdout


def test_a_comparison_shows_figures_or_why_there_are_none(gpu):
    rows = [{"backend": "int8", "ms": 1.5, "error": 0.0165}, {"backend": "sage", "note": "out of memory"}]
    (text,) = gpu.run(f"say(safety.report(comparison={rows}).text)")
    assert "1.5 ms, error 1.65%" in text and "out of memory" in text


def test_the_report_names_no_user_and_no_home(gpu):
    home = gpu.folder / "Zoë Smith"
    home.write_text("a file in the way", encoding="utf-8")
    gpu.env |= {"HOME": str(home), "USERPROFILE": str(home), "KEEL_HOME": str(home / "keel")}
    (report,) = gpu.run(r"""
        safety.begin_prompt()
        gate.note_call(0, "pytorch", None, (), 0, r"no C:\Users\bob\x.pyd, /mnt/Zo" + "\xeb Smith/y")
        report = safety.report({"ComfyUI": "/home/carol/ComfyUI"})
        say(report.text + json.dumps(report.data))
    """)
    assert "cannot write" in report
    assert not any(private in report for private in ("Smith", "bob", "carol", gpu.folder.name))


def test_without_the_native_module_every_call_still_answers(untested):
    text, reason = untested.run("""
        from keel_attention import native
        def missing():
            raise errors.NativeUnavailable("Run install.py.")
        native.load = missing
        safety.start_self_tests(); safety.wait_for_self_tests(0); safety.begin_prompt(); safety.note_log("x")
        safety.note_node("x"); safety.end_prompt(); safety.notices(); safety.usage(); safety.flight(); safety.reset()
        say(safety.report().text); say(safety.safe_mode_reason(0))
    """)
    assert text.startswith("PyTorch attention only. Run install.py.") and reason is None
