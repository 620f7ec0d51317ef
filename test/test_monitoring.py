"""--http and --trace."""

import http.client
import json
import os
import re
import socket
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import muster as m
from harness import eventually, reserved_port


@pytest.fixture
def port():
    with reserved_port() as number:
        yield number


def get(port, path, method="GET"):
    """The status and the body; no status while nobody listens."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def probes(port):
    return get(port, "/healthz")[0], get(port, "/readyz")[0]


def test_health_and_metrics_follow_a_pool(muster, port):
    name = 'a "b" \\c'
    muster.start("serve", "-n", 2, "--name", name, "--http", f"127.0.0.1:{port}")
    eventually(lambda: probes(port) == (200, 200), "a pool that awaits its first client to be ready")
    with m.Pool(job=name) as pool:
        pool.submit_sync(int)
        with pytest.raises(m.TaskError):
            pool.submit_sync(int, "x")
        families = text_string_to_metric_families(get(port, "/metrics")[1])
        samples = {(s.name, s.labels.get("rank")): s for family in families for s in family.samples}
        assert samples["muster_job_info", None].labels["name"] == name
        assert (samples["muster_tasks_total", None].value, samples["muster_tasks_failed_total", None].value) == (2, 1)
        assert samples["muster_rank_up", "1"].value == 1 and samples["muster_rank_memory_bytes", "1"].value > 1e6

        with pytest.raises(m.RankDied):
            pool.submit_sync(os._exit, 1)
        assert probes(port) == (503, 503)
        assert get(port, "/livez")[0] == 200
        pool.restart()
        assert probes(port) == (200, 200)
    assert (get(port, "/healthz", "POST")[0], get(port, "/")[0]) == (405, 404)


def test_a_dead_rank_is_unhealthy(muster, port):
    script = "trap '' TERM; echo up; muster barrier; [ $RANK = 1 ] || exec sleep 600; "
    script += "until [ -e go ]; do sleep 0.01; done; exit 1"
    muster.start("run", "-n", 2, "--fail-grace", "10m", "--http", f"127.0.0.1:{port}", "sh", "-c", script).expect(
        "up", 2
    )
    assert probes(port) == (200, 200)
    Path("go").touch()
    eventually(lambda: probes(port) == (503, 503))
    manifest = muster.run("manifest", "--image", "trainer", "--", "run", "--http", ":9090", "true").stdout
    assert get(port, re.search(r"livenessProbe:\s+httpGet: {path: (\S+),", manifest)[1])[0] == 200


def test_an_agent_that_waits_for_its_leader_is_alive_but_not_ready(muster, port):
    with reserved_port() as nobody:
        place = "--nodes", 2, "--node-rank", 1, "--leader", f"127.0.0.1:{nobody}"
        muster.start("run", *place, "--http", f"127.0.0.1:{port}", "true")
        eventually(lambda: probes(port) == (200, 503))


def test_a_taken_port_is_named(muster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = muster.run("run", "--http", f"127.0.0.1:{taken.getsockname()[1]}", "true", status=125)
    assert job.said[0].startswith("--http: ")


def tracks():
    """The trace's events, by the name of their track. Spans on a track must nest, or Perfetto drops them."""
    events = json.loads(Path("trace.json").read_text())
    names = {event["tid"]: event["args"]["name"].split(" (")[0] for event in events if event["name"] == "thread_name"}
    found = {name: [e for e in events if e["tid"] == tid and e["ph"] != "M"] for tid, name in names.items()}
    for own in found.values():
        spans = [(event["ts"], event["ts"] + event["dur"]) for event in own if event["ph"] == "X"]
        assert not any(a < c < b < d for a, b in spans for c, d in spans)
    return found


def test_a_trace_shows_the_straggler_the_failure_and_the_restart(muster):
    script = """
        [ $RANK = 1 ] && until muster status --json | grep -q barrier; do sleep 0.01; done
        muster barrier; muster barrier; [ $RANK$MUSTER_ATTEMPT != 10 ]
    """
    muster.run("run", "-n", 2, "--max-restarts", 1, "--trace", "trace.json", "sh", "-c", script)
    seen = tracks()
    assert [event["name"] for event in seen["job"]] == ["agents join", "restart"]
    names = {event["name"] for event in seen["rank 1"]}
    assert names == {"start-up", "waiting: a barrier", "attempt 0", "exited with status 1", "attempt 1"}
    first_wait = [next(e for e in seen[rank] if e.get("cat") == "wait") for rank in ("rank 0", "rank 1")]
    assert first_wait[0]["ts"] < first_wait[1]["ts"] and first_wait[0]["dur"] > first_wait[1]["dur"]


def test_a_trace_shows_tasks(muster):
    program = "import muster; pool = muster.Pool(); pool.submit_sync(muster.barrier); pool.submit_sync(int, 'x')"
    muster.run("drive", "-n", 2, "--trace", "trace.json", sys.executable, "-c", program, status=1)
    seen = tracks()
    assert "barrier" in [event["name"] for event in seen["rank 0"] if event.get("cat") == "task"]
    assert "task failed" in [event["name"] for event in seen["rank 0"] + seen["rank 1"]]
    assert seen["job"][-1]["args"]["lines"][0].startswith("the driver")


def test_a_trace_that_nobody_reads_does_not_keep_the_job(muster):
    os.mkfifo("trace.json")
    [line] = muster.run("run", "-n", 2, "--trace", "trace.json", "true").said
    assert "the trace is not whole" in line


def test_a_manifest_probes_the_port_of_its_command(muster):
    manifest = "manifest", "--image", "trainer", "--", "serve", "-n", 2
    assert "Probe" not in muster.run(*manifest).stdout
    probed = muster.run(*manifest, "--http", ":9090").stdout
    assert all(word in probed for word in ("livenessProbe", "/livez", "readinessProbe", "/readyz", "port: 9090"))
    assert "only a port" in muster.run(*manifest, "--http", "127.0.0.1:9090", status=2).stderr
