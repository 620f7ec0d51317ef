"""Uses a pool from the cells of a Jupyter kernel, as a notebook's user would."""

from pathlib import Path

from jupyter_client import KernelManager

manager = KernelManager(transport="ipc")
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready(timeout=120)


def cell(code, typed=()):
    """What the cell shows. The interrupt button is pressed when that has a line "press"."""
    shown, typed = [], list(typed)

    def show(message):
        content = message["content"]
        shown.append(content.get("text") or content.get("ename") or content.get("data", {}).get("text/plain", ""))
        if "press\n" in shown[-1]:
            manager.interrupt_kernel()

    def answer(_):
        client.input(typed.pop(0))

    client.execute_interactive(code, output_hook=show, stdin_hook=answer, allow_stdin=True, timeout=120)
    return "".join(shown)


def expect(code, wanted, typed=()):
    shown = cell(code, typed)
    assert wanted in shown, f"{code!r} showed {shown!r}"


try:
    Path("model.py").write_text("def answer(): return 1")
    expect("import asyncio, time, muster, model\npool = muster.Pool(2)\npool", "<muster.Pool of 2 workers")
    expect("pool.submit_sync(lambda: muster.state.setdefault('kept', model.answer()))", "[1, 1]")
    Path("model.py").write_text("def answer(): return 2")
    expect("pool.reload(), await pool.submit_async(model.answer)", "(['model'], [2, 2])")

    cell("def slow(_=0):\n  if muster.rank() == 0: print('press', flush=True)\n  time.sleep(1000)")
    cell("def slow_items():\n  yield slow()")
    expect("pool.submit_sync(slow)", "KeyboardInterrupt")
    expect("list(pool.stream(slow_items))", "KeyboardInterrupt")
    expect("list(pool.options(ranks=[0]).map(slow, [1]))", "KeyboardInterrupt")
    # ipykernel 7 acts on an interrupt during any `await` only when something next wakes its loop.
    cell("async def tick():\n  while True: await asyncio.sleep(0.1)\nticks = asyncio.create_task(tick())")
    expect("await pool.submit_async(slow)", "CancelledError")
    expect("async for _ in pool.stream(slow_items): pass", "CancelledError")
    expect("pool.submit_sync(lambda: muster.state['kept'])", "[1, 1]")

    expect("def fail(n):\n  hidden = n * 2\n  assert muster.rank() == 0\npool.submit_sync(fail, 21)", "TaskError")
    expect("pool.debug()", "42\n", typed=["p hidden", "q"])
    print("all cells ran")
finally:
    client.stop_channels()
    manager.shutdown_kernel()
