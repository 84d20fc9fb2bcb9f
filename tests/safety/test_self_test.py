import json

import pytest
from fake_gpu import card


def forget(gpu, *kernels):
    """Leaves only these kernels to be tested, which keeps a test short."""
    (path,) = gpu.home.glob("verdicts/*.json")
    stored = json.loads(path.read_bytes())
    for kernel in kernels:
        del stored["kernels"][kernel]
    path.write_text(json.dumps(stored), encoding="utf-8")


@pytest.mark.windows
def test_a_sound_card_runs_and_passes_every_kernel(first_start, kernels):
    device = first_start.device()
    assert device["verdict"]["state"] == "ready"
    assert set(kernels) <= first_start.launches()
    assert all(result["loads"] and 0 < result["error_percent"] < 4 for result in device["kernels"].values())


@pytest.mark.windows
def test_a_later_start_launches_nothing(gpu):
    assert gpu.run("safety.start_self_tests(); safety.wait_for_self_tests(0); say(attend())") == ["int8"]
    assert gpu.launches() == set()


def test_a_new_driver_needs_a_new_test(gpu):
    gpu.fit(card(), driver="616.86")
    assert gpu.device()["verdict"]["state"] == "untested"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "wrong result"),
        ("nan", "not finite"),
        ("overrun", "wrote outside"),
        ("crash", "crashed (exit code 139"),
        ("hang", "hung for 5 s"),
        ("missing", "CUDA error 209"),
        ("700", "CUDA error 700"),
    ],
)
def test_a_faulty_kernel_is_refused_alone_and_never_launched_again(gpu, kernels, fault, reason):
    bad, good = kernels[:2]
    forget(gpu, bad, good)
    gpu.fit(card(faults={bad: fault}))
    limit = "self_tests.RUN_LIMIT_SECONDS = 5; " if fault == "hang" else ""
    script = f"{limit}say(gate.refusal(0, {bad!r})); say(gate.refusal(0, {good!r}))"
    refusal, no_refusal = gpu.run(script)
    assert bad in refusal and reason in refusal
    assert no_refusal is None

    gpu.launches()
    assert gpu.run(script) == [refusal, None]
    assert gpu.launches() == set()
    report = gpu.json("report")
    assert report["devices"][0]["verdict"]["state"] == "partly_refused"
    assert report["devices"][0]["kernels"][bad]["loads"] == (fault != "missing")
    assert report["last_incident"] is None


@pytest.mark.parametrize(
    ("stage", "fault", "reason"),
    [
        ("pilot_64", "idle", ""),
        ("ladder", "idle", "where few matter"),
        ("average_64", "idle", ""),
        ("moments_64", "idle", "first-order term"),
        ("rank_64", "reversed", ""),
        ("cut", "optimistic", "estimated an error of 0."),
        ("subtree", "idle", ""),
        ("halve", "large", "CUDA error 701"),
    ],
)
def test_a_faulty_stage_of_routing_refuses_the_sparse_kernel(gpu, stage, fault, reason):
    forget(gpu, "portable_64_sparse")
    gpu.fit(card(faults={stage: fault}))
    refusal, dense = gpu.run("say(gate.refusal(0, 'portable_64_sparse')); say(gate.refusal(0, 'portable_64'))")
    assert "portable_64_sparse" in refusal and reason in refusal
    assert dense is None


def test_a_host_that_stands_still_does_not_blame_the_self_test(gpu, kernels):
    forget(gpu, kernels[0])
    assert gpu.run(f"""
        self_tests.LOAD_LIMIT_SECONDS = 10
        self_tests._CHILD = "import time; time.sleep(2); " + self_tests._CHILD
        safety.start_self_tests()
        while not any(safety.home().glob("markers/*.json")):
            time.sleep(0.05)
        time.sleep(1); stand_still(10)
        say(gate.refusal(0, {kernels[0]!r}))
    """) == [None]


@pytest.mark.windows
def test_a_card_that_crashes_on_everything_is_tried_only_three_times(untested, kernels):
    untested.fit(card(faults={"*": "crash"}))
    assert untested.cli("selftest").returncode == 1
    assert len(untested.launches() & set(kernels)) == 3
    assert untested.device()["verdict"]["state"] == "refused"


def test_crashes_before_a_reset_from_a_shell_do_not_count_after_it(untested):
    untested.fit(card(faults={"*": "crash"}))
    script = "say(attend()); input(); safety.begin_prompt(); attend(); say(report.build().data['devices'][0])"
    with untested.start(script) as host:
        assert json.loads(host.stdout.readline()) == "pytorch"
        untested.cli("reset")
        untested.make("full")
        verdict = json.loads(host.communicate("\n")[0])["verdict"]
    assert verdict["state"] == "untested" and "too full" in verdict["text"]


def test_a_reset_after_a_passed_test_blames_no_child(gpu, kernels):
    forget(gpu, kernels[0])
    (text,) = gpu.run("safety.wait_for_self_tests(0); safety.reset(); say(report.build().text)")
    assert "Not tested yet: the self-test has not run" in text


def test_a_card_lost_in_the_self_test_is_not_tested_at_the_next_start(untested):
    untested.fit(card(faults={"*": "lose"}))
    untested.cli("selftest")
    untested.reboot()
    untested.launches()
    assert untested.run("safety.start_self_tests(); safety.wait_for_self_tests(0); say(guarded())") == [True]
    assert untested.launches() == set()
    assert "during a self-test" in untested.device()["verdict"]["text"]


@pytest.mark.parametrize(("condition", "reason"), [("full", "too full"), ("busy", "error 46"), ("dying", "before it")])
def test_a_card_that_cannot_be_tested_now_is_tried_again_at_the_next_prompt(gpu, kernels, condition, reason):
    forget(gpu, kernels[0])
    gpu.make(condition)
    refusal, state, later = gpu.run(f"""
        say(gate.refusal(0, {kernels[0]!r}))
        say(report.build().data["devices"][0]["verdict"]["state"])
        make({condition!r}, on=False)
        safety.begin_prompt()
        say(gate.refusal(0, {kernels[0]!r}))
    """)
    assert "not tested yet" in refusal and reason in refusal
    assert (state, later) == ("untested", None)


@pytest.mark.windows
def test_a_child_that_cannot_start_is_no_failure(untested, kernels):
    (refusal,) = untested.run(f"sys.executable += '-gone'; say(gate.refusal(0, {kernels[0]!r}))")
    assert "not tested yet" in refusal and "could not start" in refusal


def test_other_output_of_the_child_is_not_taken_for_a_report(gpu, kernels):
    forget(gpu, kernels[0])
    chatter = "print({'hook': 1}); print('no end of line', end=''); "
    assert gpu.run(f"self_tests._CHILD = {chatter!r} + self_tests._CHILD; say(gate.refusal(0, {kernels[0]!r}))") == [
        None
    ]


@pytest.mark.windows
def test_waiting_shows_progress_and_can_be_cancelled(gpu, kernels):
    forget(gpu, *kernels[:2])
    first, state = gpu.run("""
        def cancel(done, total):
            say([done, total])
            raise KeyboardInterrupt
        try:
            safety.wait_for_self_tests(0, cancel)
        except KeyboardInterrupt:
            safety.wait_for_self_tests(0)
            say(report.build().data["devices"][0]["verdict"]["state"])
    """)
    assert (first, state) == ([0, 2], "ready")


@pytest.mark.windows
def test_leaving_during_the_self_test_leaves_no_verdict_and_no_marker(untested, kernels):
    untested.fit(card(faults={"*": "hang"}))
    untested.run("""
        safety.start_self_tests()
        while not os.path.exists(os.path.join(os.environ["KEEL_FAKE_GPU"], "launches.txt")):
            time.sleep(0.05)
    """)
    untested.reboot()
    report = untested.json("report")
    assert report["devices"][0]["verdict"]["state"] == "untested"
    assert report["last_incident"] is None


def test_safe_mode_off_runs_a_refused_kernel_and_warns(gpu, kernels):
    forget(gpu, *(kernel for kernel in kernels if "_64" in kernel))
    gpu.fit(card(faults={"*": "wrong"}))
    guarded, forced, (warning,), unasked = gpu.run("""
        safety.begin_prompt()
        say(attend())
        with safety.unguarded():
            say(attend())
        say(report.notices(forced=True)); say(report.notices())
    """)
    assert (guarded, forced) == ("pytorch", "int8")
    assert "safe_mode is off" in warning and "failed its self-test" in warning and unasked == []


def test_the_dispatcher_passes_over_a_refused_kernel_and_then_gives_the_reason(gpu):
    forget(gpu, "portable_64", "portable_64_precise")
    gpu.fit(card(faults={"portable_64": "wrong", "portable_64_precise": "700"}))
    chosen, reason = gpu.run("""
        import torch
        from keel_attention import attention
        from keel_attention.call import layouts, route
        layouts.gpu_index = lambda tensor: 0
        q = torch.randn(1, 2, 64, 64)
        attention(q, q, q, backend="int8")
        say(list(route.known.values())[-1].kernel)
        try:
            attention(q, q, q, backend="precise")
        except errors.Unsupported as refusal:
            say(str(refusal))
    """)
    assert chosen == "portable_64_masked" and "portable_64_precise failed its self-test" in reason
