"""Does a little of everything, so that what these libraries load on first use is loaded too."""

import io

import matplotlib.pyplot as plt
import numpy
import pandas


def exercise() -> None:
    frame = pandas.read_csv(io.StringIO("name,size,day\na,1.5,2024-01-01\nb,2,2024-01-02"))
    frame["day"] = pandas.to_datetime(frame["day"])
    frame["root"] = numpy.sqrt(frame["size"])
    for table in frame, frame.describe(), frame.groupby("name").agg({"size": "sum"}):
        repr(table), table.to_html(), table.to_csv(), table.to_json()
    frame.plot(x="name", y="size", title="Sizes").figure.savefig(io.BytesIO(), bbox_inches="tight")
    plt.close("all")


exercise()
