import asyncio
import base64

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox
from harness import LONG_TIMEOUT
from support import cell, printed


def test_cells_share_variables_and_give_results_and_logs(box):
    first = cell(box, "import sys; n = 21; print('out'); print('err', file=sys.stderr)")
    assert (printed(first), "".join(first.logs.stderr), first.results) == ("out\n", "err\n", [])
    second = cell(box, "n * 2")
    assert second.text == "42"
    assert second.execution_count == first.execution_count + 1
    assert cell(box, "import os; os.getcwd() == '/home/user'").text == "True"
    assert cell(box, "{'a': [1, None]}").results[0].json == {"a": [1, None]}


def test_an_error_has_its_name_value_and_traceback(box):
    errors = []
    execution = box.run_code("kept = 1\nraise KeyError('no' + 'pe')", on_error=errors.append)
    assert errors == [execution.error]
    assert (execution.error.name, execution.error.value) == ("KeyError", "'nope'")
    assert "raise KeyError" in execution.error.traceback
    assert box.run_code("def").error.name == "SyntaxError"
    assert cell(box, "kept").text == "1"


def test_output_arrives_while_the_cell_runs(box, directory):
    code = f"""
import os, time
print("waiting", flush=True)
while not os.path.exists("{directory}/seen"):
    time.sleep(0.1)
42"""

    async def execute():
        same, results = await AsyncSandbox.connect(box.sandbox_id), []
        await same.run_code(
            code,
            on_stdout=lambda _: same.files.write(f"{directory}/seen", ""),
            on_result=results.append,
            timeout=LONG_TIMEOUT,
        )
        return results

    assert [it.text for it in asyncio.run(execute())] == ["42"]


def test_results_have_their_rich_forms(box):
    code = """
class Rich:
    def __repr__(self): return "rich"
    def _repr_html_(self): return "<b>rich</b>"
    def _repr_markdown_(self): return "**rich**"
    def _repr_png_(self): return b"\\x89PNG\\r\\n\\x1a\\n"
display("<svg/>", mime="image/svg+xml")
Rich()"""
    shown, main = cell(box, code).results
    assert (shown.svg, shown.is_main_result) == ("<svg/>", False)
    assert (main.text, main.html, main.markdown) == ("rich", "<b>rich</b>", "**rich**")
    assert base64.b64decode(main.png) == b"\x89PNG\r\n\x1a\n"
    assert main.is_main_result


def test_a_cells_variables_last_for_that_cell(box):
    code = "import os; print(os.getenv('FROM_SANDBOX'), os.getenv('FROM_CELL'))"
    envs = {"FROM_SANDBOX": "changed", "FROM_CELL": "cell"}
    assert printed(cell(box, code, envs=envs)) == "changed cell\n"
    assert printed(cell(box, code)) == "sandbox None\n"


def test_a_timeout_interrupts_the_cell_and_keeps_its_variables(box):
    cell(box, "import time; kept = 42")
    with pytest.raises(TimeoutException):
        box.run_code("time.sleep(3600)", timeout=1)
    assert cell(box, "kept").text == "42"


def test_a_context_has_its_own_variables_and_directory(box, directory):
    cell(box, "mine = 'default'")
    context = box.create_code_context(cwd=directory)
    assert (context.language, context.cwd) == ("python", directory)
    assert context in box.list_code_contexts()

    code = "import os; print('mine' in globals(), os.getcwd()); mine = 'other'"
    assert printed(cell(box, code, context=context)) == f"False {directory}\n"
    assert printed(cell(box, "print(mine)", context=context)) == "other\n"
    assert printed(cell(box, "print(mine)")) == "default\n"

    box.remove_code_context(context)
    assert context not in box.list_code_contexts()
    with pytest.raises(NotFoundException):
        box.run_code("1", context=context)


def test_a_restart_forgets_a_contexts_state(box, directory):
    # Bash starts far sooner than Python.
    context = box.create_code_context(cwd=directory, language="bash")
    cell(box, "word=old; cd /", context=context)
    box.restart_code_context(context)
    assert printed(cell(box, 'echo "${word-new} $PWD"', context=context)) == f"new {directory}\n"
    box.remove_code_context(context)


def test_bash_runs_beside_python(box, directory):
    cell(box, f"cd {directory}; word=shared", language="bash")
    assert printed(cell(box, 'echo "$word" >file; echo done', language="bash")) == "done\n"
    assert printed(cell(box, f"print(open('{directory}/file').read(), end='')")) == "shared\n"
    assert box.run_code("false", language="bash").error


@pytest.mark.parametrize("language", ["javascript", "cobol"])
def test_a_language_that_the_image_lacks_is_refused_by_name(box, language):
    with pytest.raises(SandboxException, match=f"(?i){language}"):
        box.run_code("1", language=language)
