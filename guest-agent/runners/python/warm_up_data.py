"""Does a little of everything, so that what these libraries load on first use is loaded too."""

import importlib
import io

import matplotlib.pyplot as plt
import numpy
import pandas

# What a cell's shell and the common magics need.
IPYTHON = """
    IPython.display IPython.core.history IPython.core.magics.basic IPython.core.magics.config
    IPython.core.magics.execution IPython.core.magics.extension IPython.core.magics.osm
    IPython.core.magics.packaging IPython.core.magics.pylab IPython.core.magics.script
    IPython.core.application IPython.core.oinspect IPython.core.pylabtools IPython.lib.pretty
""".split()


def exercise() -> None:
    frame = pandas.read_csv(io.StringIO("name,size,day\na,1.5,2024-01-01\nb,2,2024-01-02"))
    frame["day"] = pandas.to_datetime(frame["day"])
    frame["root"] = numpy.sqrt(frame["size"])
    for table in frame, frame.describe(), frame.groupby("name").agg({"size": "sum"}):
        repr(table), table.to_html(), table.to_csv(), table.to_json()
    frame.plot(x="name", y="size", title="Sizes").figure.savefig(io.BytesIO(), bbox_inches="tight")
    plt.close("all")


exercise()
# Most of what seaborn, scikit-learn and statsmodels take to import.
importlib.import_module("scipy.stats")
for name in IPYTHON:
    importlib.import_module(name)
# The runner will replace this. If it added it, later imports would find the class changed.
importlib.import_module("IPython").InteractiveShell._instance = None
