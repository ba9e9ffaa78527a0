"""Turns 100 KB of orders into 100 KB of report, by way of 20 MB of objects."""

import collections
import csv
import datetime
import decimal
import json
import re

ADDRESS = re.compile(r"<([^@>]+)@")
INSTALMENTS = 32


def handler(inputs: dict[str, str]) -> dict[str, object]:
    owed: dict[str, decimal.Decimal] = collections.defaultdict(decimal.Decimal)
    payments, lines = [], []
    for order in csv.DictReader(inputs["csv"].splitlines()):
        customer = ADDRESS.findall(order["customer"])[0]
        date = datetime.date.fromisoformat(order["date"])
        total = decimal.Decimal(order["price"]) * int(order["count"])
        owed[customer] += total
        for week in range(INSTALMENTS):
            due = date + datetime.timedelta(weeks=week)
            payments.append({"customer": customer, "due": due, "amount": total / INSTALMENTS})
        lines.append(json.dumps([order["id"], customer, date.isoformat(), str(total)]))
    busiest = collections.Counter(payment["due"] for payment in payments).most_common(10)
    return {
        "orders": lines,
        "owed": {customer: str(total) for customer, total in owed.items()},
        "busiest": [[str(day), count] for day, count in busiest],
    }
