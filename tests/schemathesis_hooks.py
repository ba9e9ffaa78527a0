"""Turns half of the generated requests into ones that reach a guest."""

import schemathesis

schemathesis.serializer.alias("application/x-tar", "application/octet-stream")


@schemathesis.hook
def map_body(context, body):
    if isinstance(body, dict) and len(str(body)) % 2:
        kept = {name: body[name] for name in body if name not in ("image", "mode", "limits")}
        return {"code": "def handler(inputs): return inputs", **kept, "language": "python"}
    return body
