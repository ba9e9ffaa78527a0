"""The cells, and the form in which each side records what they gave."""

from pathlib import Path

# These run again after a shell has been made, which must change nothing.
WITHOUT_SHELL = "plain"


def notebooks():
    """Each file's cells, by name. They run in order in one interpreter."""
    for path in sorted(Path(__file__).with_name("cells").glob("*.txt")):
        cells = (it.partition("\n") for it in f"\n{path.read_text()}".split("\n#### ")[1:])
        yield path.stem, {name: code.rstrip("\n") for name, _, code in cells}


def new_record():
    """`outputs` has text from standard output, and each display as a dictionary of its forms."""
    return {"outputs": [], "stderr": "", "result": None, "error": None}
