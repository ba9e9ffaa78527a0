"""Keeps the CPU busy, and the kernel idle."""


def handler(turns: int) -> int:
    total = 0
    for number in range(turns):
        total = (total * 31 + number) % 1_000_003
    return total
