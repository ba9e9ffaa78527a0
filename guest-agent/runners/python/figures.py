"""Displays the figures of matplotlib and plotly."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from displays import Displays
    from preloaded import PreloadedModules


class Figures:
    """`show` closes a figure, so that the next plot has its own. Saving it afterwards still works.

    pyplot makes a blank figure for whatever comes after `show`. If that is saved with nothing drawn
    in it, the figure that was shown is saved instead.
    """

    def __init__(self, preloaded: PreloadedModules, displays: Displays) -> None:
        self.preloaded, self.displays = preloaded, displays
        self.shown: Any = None
        self.successor: Any = None
        preloaded.on_import("matplotlib.backend_bases", self.patch_show)
        preloaded.on_import("matplotlib.figure", self.patch_savefig)
        preloaded.on_import("matplotlib.pyplot", self.watch_pyplot)
        preloaded.on_import("matplotlib.font_manager", add_fonts("extend_font_manager"))
        preloaded.on_import("matplotlib._mathtext", add_fonts("extend_mathtext"))
        preloaded.on_import("plotly.io._renderers", self.add_plotly_renderer)

    def end_cell(self) -> None:
        if helpers := sys.modules.get("matplotlib._pylab_helpers"):
            try:
                for manager in sorted(helpers.Gcf.get_all_fig_managers(), key=lambda it: it.num):
                    self.show(manager.canvas.figure)
            finally:
                # A figure that cannot be drawn would otherwise fail every later cell.
                helpers.Gcf.destroy_all()

    def show(self, figure: Any) -> None:
        """pyplot shows its figures from the least to the most recently used."""
        if figure is self.successor and is_blank(figure):
            sys.modules["matplotlib._pylab_helpers"].Gcf.destroy_fig(figure)
        else:
            self.displays.display(figure)
            self.shown = figure
        self.successor = None

    def patch_show(self, module: Any) -> None:
        """`pyplot.show` ends in this method with any backend that has no window."""
        self.preloaded.patch(
            module.FigureManagerBase, "show", lambda it: self.show(it.canvas.figure)
        )

    def patch_savefig(self, module: Any) -> None:
        real = module.Figure.savefig

        def savefig(figure: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if figure is self.successor and is_blank(figure):
                copy_labels(figure, self.shown)
                figure = self.shown
            return real(figure, *arguments, **keywords)

        self.replace(module.Figure, "savefig", savefig)

    def watch_pyplot(self, pyplot: Any) -> None:
        real = pyplot.gcf

        def gcf() -> Any:
            is_new = self.shown is not None and not pyplot.get_fignums()
            figure = real()
            if is_new:
                self.successor = figure
            return figure

        self.replace(pyplot, "gcf", gcf)

    def add_plotly_renderer(self, module: Any) -> None:
        """plotly would look for a browser, or give only JSON, which few clients can draw."""
        displays = self.displays

        class Renderer(module.ExternalRenderer):  # type: ignore[misc]
            def __init__(self, config: object = None) -> None:
                self.config = config

            def render(self, figure: dict[str, Any]) -> None:
                to_html = sys.modules["plotly.io"].to_html
                page = to_html(figure, self.config, include_plotlyjs="cdn", validate=False)
                forms = module.PlotlyRenderer(self.config).to_mimebundle(figure)
                displays.publish(forms | {"text/html": page, "text/plain": "<plotly figure>"})

        module.renderers["oncevm"] = Renderer()
        if not os.environ.get("PLOTLY_RENDERER"):
            module.renderers.default = "oncevm"

    def replace(self, owner: object, name: str, function: Callable[..., object]) -> None:
        wrapper = self.preloaded.module("functools").update_wrapper(function, getattr(owner, name))
        self.preloaded.patch(owner, name, wrapper)


def add_fonts(function: str) -> Callable[[Any], None]:
    """Gives python-data's fonts to a matplotlib that a job's packages put before the image's."""

    def extend(module: Any) -> None:
        if "_oncevm_fonts" not in vars(module):
            try:
                getattr(__import__("_oncevm_fonts"), function)(module)
            except (ImportError, AttributeError):
                # This is another image, or a release of matplotlib with other internals.
                return

    return extend


def is_blank(figure: Any) -> bool:
    texts = [it for it in figure.texts if it is not figure._suptitle]
    if texts or figure.artists or figure.lines or figure.patches or figure.images:
        return False
    return not any(it.has_data() or it.texts or it.tables or it.artists for it in figure.axes)


def copy_labels(blank: Any, figure: Any) -> None:
    """Copies the labels that the program set between showing the figure and saving it."""
    if blank._suptitle:
        figure.suptitle(blank._suptitle.get_text())
    for axes in blank.axes[:1] if figure.axes else ():
        labels = {
            "title": axes.get_title(),
            "xlabel": axes.get_xlabel(),
            "ylabel": axes.get_ylabel(),
        }
        figure.gca().set(**{name: text for name, text in labels.items() if text})
