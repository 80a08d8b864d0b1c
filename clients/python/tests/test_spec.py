import pytest
from servers import RESULT

from ramet import Node, Python, Runtime, VmSpec


def test_lists_grow_maps_gain_entries_and_the_rest_is_replaced():
    first = VmSpec(cpus=1, apt=["a"], env={"A": "1", "B": "1"}, network={"allow": ["a"]})
    first = first.add(persistence={"type": "sticky", "priority": 1}).file("/a", "", mode=0o600)
    second = first.add(cpus=2, apt=["b"], env={"B": "2"}, network={"allow": ["b"]})
    assert second.add(persistence={"type": "persistent"}).file("/a", b"\xff") == {
        "cpus": 2,
        "apt": ["a", "b"],
        "env": {"A": "1", "B": "2"},
        "network": {"allow": ["a", "b"]},
        "persistence": {"type": "persistent"},
        "files": {"/a": {"content": "/w==", "encoding": "base64"}},
    }


def test_a_spec_never_changes():
    packages = ["a"]
    spec = VmSpec(apt=packages)
    packages.append("b")
    spec["apt"].append("c")
    spec.add(apt=["d"]).with_(Node()).snapshot().add(apt=["e"])
    assert spec == {"apt": ["a"]}


def test_what_follows_a_snapshot_is_built_on_it():
    inner = VmSpec(mem_size_gb=1)
    assert inner.snapshot().add(setup=["make"]) == {"spec": {"memSizeGb": 1}, "setup": ["make"]}
    assert VmSpec(spec=inner) == inner.snapshot()


def test_a_built_in_runtime_is_named_once():
    assert VmSpec(with_=["node"]).with_(Node(), Python(), Python()) == {"with": ["node", "python"]}


def test_code_is_one_argument(server, vm):
    server.replies += [RESULT, RESULT]
    assert Python().run_code(vm, "'$a'").stdout == Node().run_code(vm, "-1").stdout == "out"
    assert [each.body["command"] for each in server.requests] == [
        ["python3", "-c", "'$a'"],
        ["node", "--eval=-1"],
    ]


def test_a_runtime_that_forgets_its_result_is_named():
    class Forgetful(Runtime):
        def configure(self, spec):
            spec.add(apt=["a"])

    with pytest.raises(TypeError, match="Forgetful.configure"):
        VmSpec().with_(Forgetful())
    with pytest.raises(TypeError, match="takes runtimes"):
        VmSpec().with_("node")


def test_a_field_in_two_spellings_is_refused():
    with pytest.raises(TypeError, match="skipCache"):
        VmSpec(skip_cache=True, skipCache=False)


def test_a_printed_spec_shows_no_password():
    assert "hunter2" not in repr(VmSpec(repos=[{"repo": "https://me:hunter2@git.test/a", "path": "/a"}]))
