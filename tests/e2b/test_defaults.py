"""The templates that the SDKs ask for when they are given none."""

import base64

import e2b
import pytest
from harness import LONG_TIMEOUT
from support import cell, create, printed, run

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def interpreter(service):
    service.prepare("code-interpreter")
    with create(None) as box:
        yield box


def test_the_base_template_has_sudo_and_the_usual_tools(service):
    service.prepare("base")
    with e2b.Sandbox.create(timeout=3600, request_timeout=LONG_TIMEOUT) as box:
        command = (
            "whoami; sudo whoami; python3 -c 'print(6*7)'; node -p '6*7'; hash git gcc pip npm"
        )
        assert run(box, command).stdout.split() == ["user", "root", "42", "42"]


def test_a_data_frame_comes_as_text_html_and_data(interpreter):
    (frame,) = cell(interpreter, "import pandas; pandas.DataFrame({'n': [1, 4, 9]})").results
    assert frame.text.split() == ["n", "0", "1", "1", "4", "2", "9"]
    assert "<table" in frame.html
    assert frame.data == {"n": [1, 4, 9]}


def test_a_plot_comes_as_a_picture_and_a_chart(interpreter):
    code = "import matplotlib.pyplot as plt; plt.plot([1, 4, 9]); plt.title('Squares'); plt.show()"
    (plot,) = cell(interpreter, code).results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    assert (plot.chart.type, plot.chart.title) == ("line", "Squares")
    assert [y for _, y in plot.chart.elements[0].points] == [1, 4, 9]


def test_a_shell_escape_runs(interpreter):
    assert printed(cell(interpreter, "!echo $((6 * 7))")).strip() == "42"


@pytest.mark.parametrize(
    ("language", "declaration"),
    [("javascript", "const n = 21"), ("typescript", "const n: number = 21")],
)
def test_node_runs_beside_python(interpreter, language, declaration):
    cell(interpreter, "n = 1")
    cell(interpreter, declaration, language=language)
    assert cell(interpreter, "await Promise.resolve(n * 2)", language=language).text == "42"
    error = interpreter.run_code("throw new RangeError('far')", language=language).error
    assert (error.name, error.value) == ("RangeError", "far")
    assert cell(interpreter, "n").text == "1"
