"""Times a sandbox from its creation to its first result, through E2B's SDK and our client."""

import argparse
import math
import os
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import httpx
import oncevm
from e2b_code_interpreter import Sandbox
from harness import closed_network, serving, variables, wait_for

CODE = "6 * 7"
POOL = 2
TARGET = 2
# These open connections and load modules, so they are not counted.
FIRST_ROUNDS = 3


def through_sdk(image: str) -> float:
    start = time.perf_counter()
    with Sandbox.create(image) as box:
        execution = box.run_code(CODE)
        seconds = time.perf_counter() - start
    assert execution.text == "42", execution
    return seconds


def through_client(client: oncevm.Client, image: str) -> float:
    start = time.perf_counter()
    with client.sandbox(image) as box:
        run = box.cell(CODE)
        seconds = time.perf_counter() - start
    assert run.result == 42, run
    return seconds


def waiting(http: httpx.Client) -> int:
    counts = re.findall(r"^oncevm_pool_waiting\S* (\d+)", http.get("/metrics").text, re.MULTILINE)
    return sum(map(int, counts))


def measure(url: str, image: str, rounds: int) -> tuple[list[float], list[float]]:
    sdk: list[float] = []
    own: list[float] = []
    with oncevm.Client(url) as client, httpx.Client(base_url=url) as http:
        turns = [(sdk, partial(through_sdk, image)), (own, partial(through_client, client, image))]
        for _ in range(FIRST_ROUNDS + rounds):
            for times, turn in turns:
                wait_for(lambda: waiting(http) >= POOL)
                times.append(turn())
            # Neither always follows the other.
            turns.reverse()
    return sdk[FIRST_ROUNDS:], own[FIRST_ROUNDS:]


def summary(times: list[float]) -> list[float]:
    return [statistics.median(times), sorted(times)[math.ceil(len(times) * 0.9) - 1], max(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default="python", help="a Python image (python)")
    parser.add_argument("--rounds", type=int, default=100, help="sandboxes for each client (100)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    with (
        tempfile.TemporaryDirectory() as directory,
        closed_network(),
        serving(Path(directory), [f'pools."{options.image}" = {POOL}']) as port,
    ):
        url = f"http://127.0.0.1:{port}"
        os.environ.update(variables(url))
        sdk, own = map(summary, measure(url, options.image, options.rounds))

    print(f"From creation to the first result in {options.image}, {options.rounds} times each\n")
    print(f"{'':14}{'median':>11}{'p90':>11}{'max':>11}")
    for name, figures in [("E2B's SDK", sdk), ("Our client", own)]:
        print(f"{name:14}" + "".join(f"{it * 1000:8.1f} ms" for it in figures))
    print(f"{'Ratio':14}" + "".join(f"{a / b:11.2f}" for a, b in zip(sdk, own, strict=True)))
    verdict = "met" if sdk[0] <= TARGET * own[0] else "MISSED"
    print(f"\nThe target, a ratio of medians of at most {TARGET}, is {verdict}.")


if __name__ == "__main__":
    main()
