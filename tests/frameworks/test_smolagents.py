"""A CodeAgent with a scripted model, whose code runs in smolagents' executor for E2B."""

import zipfile

from harness import LONG_TIMEOUT
from smolagents import ChatMessage, CodeAgent, MessageRole, Model


class ScriptedModel(Model):
    def __init__(self, cells):
        super().__init__()
        self.cells = iter(cells)

    def generate(self, messages, **options):
        content = f"Thought: next.\n<code>\n{next(self.cells)}\n</code>"
        return ChatMessage(role=MessageRole.ASSISTANT, content=content)


def finish_task(module, total, **sandbox):
    """The agent installs a module, makes a mistake, and answers from an earlier variable."""
    cells = [
        f"import {module}\ntotal = int({total})\nprint('the total is', total)",
        "total / 0",
        "final_answer({'double': total * 2})",
    ]
    with CodeAgent(
        tools=[],
        model=ScriptedModel(cells),
        additional_authorized_imports=[module],
        executor_type="e2b",
        executor_kwargs={"timeout": 3600, "request_timeout": LONG_TIMEOUT, **sandbox},
        max_steps=len(cells),
    ) as agent:
        answer = agent.run("Double the total.", additional_args={"numbers": [1, 4, 16]})
        _, summed, mistaken, _ = agent.memory.steps
    assert "the total is 21" in summed.observations
    assert "ZeroDivisionError\ndivision by zero" in str(mistaken.error)
    assert answer == {"double": 42}


def write_wheel(directory, name, files):
    files = files | {
        f"{name}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{name}-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        f"{name}-1.dist-info/RECORD": "",
    }
    (directory / name).mkdir()
    with zipfile.ZipFile(directory / name / f"{name}-1-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


def test_a_task_is_finished_in_the_default_template(prepare):
    prepare("code-interpreter")
    finish_task("pandas", "pandas.Series(numbers).sum()")


def test_a_task_is_finished_with_a_package_from_a_granted_index(wheels):
    directory, address = wheels
    write_wheel(directory, "adder", {"adder.py": "add = sum"})
    # smolagents always installs and imports these two, and needs nothing in them for this task.
    write_wheel(directory, "numpy", {"numpy.py": ""})
    write_wheel(directory, "pillow", {"PIL/__init__.py": "", "PIL/Image.py": ""})
    envs = {"PIP_INDEX_URL": f"http://{address}"}
    finish_task("adder", "adder.add(numbers)", template="python", envs=envs)
