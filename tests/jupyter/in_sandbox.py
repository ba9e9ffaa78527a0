"""in_sandbox.py ONCEVM IMAGE: runs the corpus in sandboxes, and prints what each cell gave."""

import base64
import json
import re
import subprocess
import sys
import tempfile
import threading

import oncevm
from corpus import WITHOUT_SHELL, new_record, notebooks

HOUR_MS = 3_600_000
SETTINGS = f"ceilings.lifetime_ms = {HOUR_MS}\n"


def record_of(run):
    record, stdout, done = new_record(), run.stdout.encode(), 0
    groups = {}
    for form in run.displays:
        if form.group not in groups:
            record["outputs"] += [stdout[done : form.stdout_offset].decode(), {}]
            groups[form.group], done = record["outputs"][-1], form.stdout_offset
        text = base64.b64encode(form.content).decode() if form.text is None else form.text
        groups[form.group][form.mime] = json.loads(text) if form.mime.endswith("json") else text
    record["outputs"].append(stdout[done:].decode())
    record["stderr"] = run.stderr.replace(run.error.traceback, "") if run.error else run.stderr
    record["result"] = None if run.result is None else [run.result]
    record["error"] = run.error and run.error.type
    return record


def run_notebook(client, cells, prefix=""):
    with client.sandbox(image, lifetime_ms=HOUR_MS) as box:
        records = {}
        for name, code in cells.items():
            records[name] = record_of(box.cell(prefix + code, limits={"wall_ms": 600_000}))
            prefix = ""
        return records


program, image = sys.argv[1:]
with tempfile.NamedTemporaryFile("w", suffix=".toml") as settings:
    print(SETTINGS, file=settings, flush=True)
    command = [program, "serve", "--listen", "127.0.0.1:0", "--config", settings.name]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not log.endswith(": ready\n"):
                log += server.stderr.readline() or sys.exit(log)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            with oncevm.Client(re.search(r"http://\S+", log)[0]) as client:
                client.prepare(image)
                corpus = dict(notebooks())
                records = {name: run_notebook(client, cells) for name, cells in corpus.items()}
                with_shell = "In[1] = In[1].partition('\\n')[2]; get_ipython()\n"
                records["with a shell"] = run_notebook(client, corpus[WITHOUT_SHELL], with_shell)
        finally:
            server.kill()
json.dump(records, sys.stdout, indent=1)
