"""A stand-in for a torch with NCCL. Its records have the form that FlightRecorder::dump and dump_json give them."""

import json
import pickle
import sys
import time
import traceback
import types

entries, status = [], {}
_inductor = None  # as after DistributedDataParallel has been made


def record(group, name, seq, *, done, size=4, p2p=False):
    frames = [{"name": f.name, "filename": f.filename, "line": f.lineno} for f in traceback.extract_stack()[-2::-1]]
    entries.append({
        "frames": frames, "record_id": len(entries), "pg_id": int(group), "process_group": (group, "undefined"),
        "thread_name": "python", "thread_id": "1", "collective_seq_id": seq, "p2p_seq_id": int(p2p),
        "op_id": len(entries) + 1, "profiling_name": f"nccl:{name}", "time_created_ns": time.time_ns(),
        "input_sizes": [[size]], "input_dtypes": ["BFloat16"], "output_sizes": [[size]], "output_dtypes": ["BFloat16"],
        "state": "completed" if done else "scheduled", "time_discovered_started_ns": None,
        "time_discovered_completed_ns": time.time_ns() if done else None,
        "retired": done, "timeout_ms": 600000, "is_p2p": p2p,
    })  # fmt: skip
    kinds = "completed", "enqueued", "started"
    counters = status.setdefault(group, {f"last_{kind}_collective": -1 for kind in kinds})
    counters["last_enqueued_collective"] = seq
    if done:
        counters["last_completed_collective"] = seq


def _dump():
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1, 2, 3]"}}
    return {"version": "2.10", "comm_lib_version": "2.27.5", "pg_config": config, "pg_status": status}


def _as_pickle(include_collectives, include_stack_traces, only_active):
    return pickle.dumps(_dump() | {"entries": entries})


def _as_json(include_collectives, only_active):
    dump = _dump() | {"pg_status": {n: {key: str(value) for key, value in c.items()} for n, c in status.items()}}
    if include_collectives and entries:
        dump["entries"] = [{key: 0 if v is None else v for key, v in e.items() if key != "frames"} for e in entries]
    return json.dumps(dump, sort_keys=True, separators=(",", ":")).encode()


sys.modules["torch._C._distributed_c10d"] = types.SimpleNamespace(
    _dump_nccl_trace=_as_pickle, _dump_nccl_trace_json=_as_json
)
