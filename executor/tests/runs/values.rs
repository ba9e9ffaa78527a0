//! What a Python function's result becomes, beyond the types that JSON has.

use oncevm_executor::{Job, Status};
use serde_json::{Value, json};

use crate::support::*;

const STANDARD: &str = "
import dataclasses, enum
from datetime import *
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

class Colour(enum.Enum):
    RED = 'red'

@dataclasses.dataclass
class Order:
    total: Decimal
    parts: object = ()
";

fn returning(image: &str, setup: &str, value: &str) -> Job {
    job(image, &format!("{setup}\ndef handler(_): return {value}")).inputs(json!(0))
}

fn result(job: Job) -> Value {
    run_expecting(Status::Ok, job).result.unwrap()
}

#[track_caller]
fn assert_invalid(job: Job, reason: &str) {
    let error = run_expecting(Status::Error, job).error.unwrap();
    assert_eq!(error.kind, "InvalidResult");
    assert!(error.message.contains(reason), "{error:?}");
}

#[test]
fn times_decimals_and_dataclasses_have_a_json_form() {
    let value = "{
        date(2024, 2, 29): [datetime(2024, 2, 29, 1, 2, 3, 4, UTC), time(1, 2)],
        'durations': [timedelta(1, 3723.5), -timedelta(minutes=1), timedelta()],
        Colour.RED: Order(Decimal('0.10'), [Order(Decimal('1E+30'))]),
        1: [Colour.RED, Fraction(1, 3), Path('/tmp/a'), None],
    }";
    let expected = json!({
        "2024-02-29": ["2024-02-29T01:02:03.000004+00:00", "01:02:00"],
        "durations": ["P1DT1H2M3.5S", "-PT1M", "PT0S"],
        "red": {"total": "0.10", "parts": [{"total": "1E+30", "parts": []}]},
        "1": ["red", "1/3", "/tmp/a", null],
    });
    assert_eq!(result(returning("python", STANDARD, value)), expected);
}

#[test]
fn what_would_lose_its_meaning_is_refused() {
    for (value, reason) in [
        ("Order(float('nan'))", "Out of range float"),
        ("Decimal('NaN')", "not finite"),
        ("Order(1, {2})", "type set"),
        ("{date(2024, 1, 1): 1, '2024-01-01': 2}", "two keys"),
        ("(it := Order(1, []), it.parts.append(it))", "recursion"),
    ] {
        assert_invalid(returning("python", STANDARD, value), reason);
    }
}

#[test]
fn converting_a_result_imports_nothing() {
    let setup = "import atexit, sys, datetime
before = set(sys.modules)
atexit.register(lambda: print(set(sys.modules) - before))";
    assert_eq!(output(returning("python", setup, "datetime.date.min")), "set()\n");
}

#[test]
#[ignore = "needs python-data"]
fn numpy_and_pandas_values_have_a_json_form() {
    let setup = "import numpy as np, pandas as pd, uuid";
    let value = "{
        np.int64(7): [np.uint64(2**64 - 1), np.float32(0.5), np.longdouble(2), np.bool_(True)],
        'arrays': [np.eye(2, dtype=int), np.array(1.5), np.ma.array([1, 2], mask=[0, 1])],
        'times': np.array([['2024-02-29T01:02:03.000000004']], 'M8[ns]'),
        'records': np.array([(1, 90)], [('n', 'i4'), ('took', 'm8[s]')]),
        pd.Timestamp('2024-02-29', tz='UTC'): [pd.Timedelta(1, 'ns'), uuid.UUID(int=1)],
    }";
    let expected = json!({
        "7": [u64::MAX, 0.5, 2.0, true],
        "arrays": [[[1, 0], [0, 1]], 1.5, [1, null]],
        "times": [["2024-02-29T01:02:03.000000004"]],
        "records": [{"n": 1, "took": "PT1M30S"}],
        "2024-02-29T00:00:00+00:00": ["PT0.000000001S", "00000000-0000-0000-0000-000000000001"],
    });
    assert_eq!(result(returning("python-data", setup, value)), expected);
    for (value, reason) in [
        ("np.array([np.nan])", "Out of range float"),
        ("pd.NaT", "NaT"),
        ("np.array(['NaT'], 'M8[s]')", "NaT"),
        ("np.array([b'a'])", "type bytes"),
    ] {
        assert_invalid(returning("python-data", setup, value), reason);
    }
}
