"""The release workflow's own scripts, with a stand-in for gh."""

import os
import re

import pytest
from sandbox import ROOT, run

from keel_setup.project import source_tag

yaml = pytest.importorskip("yaml")
pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs bash")
WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text(encoding="utf-8"))
JOBS = WORKFLOW["jobs"]
GH = """gh() { if [ "$2" = view ]; then [ -n "$DRAFT" ] && echo "$DRAFT"; else echo "$1 $2"; fi; }\n"""


def last_script(job, draft, **environment):
    script = GH + JOBS[job]["steps"][-1]["run"]
    return run("bash", "-ec", script, cwd=ROOT, DRAFT=draft, GITHUB_REF_TYPE="branch", **environment).splitlines()


@pytest.mark.parametrize(
    ("draft", "calls"),
    [
        pytest.param("", ["run download", "release create"], id="no release"),
        pytest.param("true", ["release delete", "run download", "release create"], id="a killed job's draft"),
        pytest.param("false", [], id="published"),
    ],
)
def test_only_a_published_release_stops_it(tmp_path, draft, calls):
    output = tmp_path / "output"
    output.touch()
    last_script("name", draft, GITHUB_OUTPUT=output)
    assert output.read_text() == (f"tag={source_tag()}\n" if calls else "")
    assert last_script("publish", draft, TAG=source_tag()) == calls


def test_it_publishes_after_the_full_matrix_and_only_gh_may_write():
    assert "build" in JOBS["publish"]["needs"]
    assert any(".ci/run --full" in step.get("run", "") for step in JOBS["build"]["steps"])
    assert WORKFLOW["permissions"] == {"contents": "read"}
    assert [name for name, job in JOBS.items() if "permissions" in job] == ["publish"]
    actions = {name: [step["uses"] for step in job["steps"] if "uses" in step] for name, job in JOBS.items()}
    assert actions["publish"] == []
    assert all(re.fullmatch(r".+@[0-9a-f]{40}", action) for used in actions.values() for action in used)
