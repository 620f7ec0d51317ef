"""MUSTER_LOG."""

import sys


def test_the_debug_log_tells_what_was_decided_and_no_secret(muster):
    driver = muster.script("""
        import muster
        def task(text):
            raise ValueError(text)
        try:
            muster.Pool(env={"TOKEN": "hush-variable"}).submit_sync(task, "hush-" + "argument")
        except muster.TaskError:
            pass
    """)
    env = {"MUSTER_LOG": "debug", "MUSTER_SECRET": "hush-secret"}
    log = muster.run("drive", "-n", 2, sys.executable, driver, env=env).stderr
    for line in "type=job.Joined", "name=default attempt=0 phase=running", "name=task", "msg=ended", "stage=ended":
        assert line in log
    assert "hush" not in log
    assert muster.run("run", "true", env={"MUSTER_LOG": "all"}, status=2).said == [
        "MUSTER_LOG=all: give debug, or leave it empty"
    ]
