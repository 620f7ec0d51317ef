"""Real TCPStore clients cannot tell muster's server from torch's."""

import json
from pathlib import Path

import pytest

import beds

CLIENT = Path(__file__).parent / "programs/tcpstore_client.py"


@pytest.mark.parametrize("bed", ["newest", "torch", "torch-old"])
def test_clients_get_the_answers_of_torchs_own_server(muster, bed):
    answers = json.loads(muster.run("run", "-n", 1, beds.python(bed), CLIENT).stdout)
    assert answers["muster"] == answers["torch"]
    assert answers["muster"]["limits"] == ["True", "False", "False"]
    assert ("barrier" in answers["muster"]) == (bed != "torch-old")
