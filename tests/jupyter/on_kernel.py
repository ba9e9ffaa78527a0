"""Runs the corpus on a real ipykernel, and prints what each cell gave."""

import ast
import json
import re
import sys
import tempfile

from corpus import new_record, notebooks
from jupyter_client.manager import KernelManager


def json_form(text):
    """What oncevm documents as the result of a value that Jupyter prints as `text`."""
    try:
        value = ast.literal_eval(re.sub(r"^np\.\w+\((.*)\)$", r"\1", text))
        return [json.loads(json.dumps(value))]
    except (SyntaxError, TypeError, ValueError):
        return None


def run(client, code):
    record = new_record()

    def note(message):
        kind, content = message["msg_type"], message["content"]
        if kind == "stream" and content["name"] == "stderr":
            record["stderr"] += content["text"]
        elif kind == "stream":
            record["outputs"].append(content["text"])
        elif kind == "error":
            record["error"] = content["ename"]
        elif kind == "clear_output":
            record["outputs"].clear()
        elif kind in ("display_data", "update_display_data", "execute_result"):
            forms = content["data"]
            if kind == "execute_result":
                record["result"] = json_form(forms["text/plain"])
            if kind != "execute_result" or not record["result"] or len(forms) > 1:
                record["outputs"].append(forms)

    reply = client.execute_interactive(code, output_hook=note, timeout=300)["content"]
    record["error"] = record["error"] or reply.get("ename")
    # Jupyter shows these in a pane of their own.
    pages = [it for it in reply.get("payload", ()) if it["source"] == "page"]
    record["outputs"] += [it["data"]["text/plain"] + "\n" for it in pages]
    return record


records = {}
for notebook, cells in notebooks():
    with tempfile.TemporaryDirectory() as directory:
        manager = KernelManager(transport="ipc", ip=f"{directory}/.socket")
        manager.start_kernel(cwd=directory, stdout=sys.stderr)
        client = manager.client()
        client.start_channels()
        try:
            client.wait_for_ready(timeout=300)
            records[notebook] = {name: run(client, code) for name, code in cells.items()}
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
json.dump(records, sys.stdout, indent=1)
