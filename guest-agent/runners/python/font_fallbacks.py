"""Lets matplotlib draw the world's main scripts, whichever font a program or a theme has chosen.

No setting can do that: matplotlib takes one font for each family, and themes replace the families.
So the image's matplotlib calls these functions as it loads, and the runner does for a job's own.
"""

import dataclasses
import functools
import os
from typing import Any

SCRIPTS = """
    Arabic Hebrew Devanagari Bengali Gurmukhi Gujarati Oriya Tamil Telugu Kannada Malayalam Sinhala
    Thai Lao Khmer Myanmar Ethiopic
""".split()
FALLBACKS = ["DejaVu Sans", "Noto Sans CJK SC", *(f"Noto Sans {it}" for it in SCRIPTS)]
# The fonts of Windows, macOS and other Linux systems that programs ask for by name.
SUBSTITUTES = {
    "Noto Sans CJK SC": """SimHei, SimSun, NSimSun, KaiTi, FangSong, DengXian, Microsoft YaHei,
        PingFang SC, Heiti SC, Songti SC, STHeiti, STSong, Hiragino Sans GB, Arial Unicode MS,
        WenQuanYi Micro Hei, WenQuanYi Zen Hei, Source Han Sans SC, Source Han Sans CN,
        Noto Sans SC""",
    "Noto Sans CJK TC": "Microsoft JhengHei, PMingLiU, PingFang TC, Heiti TC, Noto Sans TC",
    "Noto Sans CJK JP": """MS Gothic, MS PGothic, Meiryo, Yu Gothic, Hiragino Sans, IPAGothic,
        IPAexGothic, IPAPGothic, TakaoPGothic, Noto Sans JP""",
    "Noto Sans CJK KR": """Malgun Gothic, Gulim, Dotum, AppleGothic, Apple SD Gothic Neo,
        NanumGothic, NanumBarunGothic, Noto Sans KR""",
}
BOLD = 600
# Each holds all its fallbacks open, so matplotlib's 64 could use up the descriptors.
MAX_OPEN_FONTS = 24


def extend_font_manager(module: Any) -> None:
    manager, kind = module.fontManager, module.FontManager
    find_fonts, add_font = kind._find_fonts_by_props, kind.addfont
    substitutes = make_substitutes(manager.ttflist)
    fallbacks = {
        is_bold: [module.FontPath(it.fname, it.index) for it in choose(manager.ttflist, is_bold)]
        for is_bold in (False, True)
    }

    @functools.wraps(find_fonts)
    def find_with_fallbacks(
        self: Any, prop: Any, fontext: str = "ttf", directory: Any = None, *rest: Any, **more: Any
    ) -> Any:
        found = find_fonts(self, prop, fontext, directory, *rest, **more)
        if fontext != "ttf" or directory:
            return found
        weight = module.FontProperties._from_any(prop).get_weight()
        is_bold = module.weight_dict.get(weight, weight) >= BOLD
        return found + [it for it in fallbacks[is_bold] if it not in found]

    @functools.wraps(add_font)
    def add_over_substitutes(self: Any, path: Any) -> None:
        count = len(self.ttflist)
        add_font(self, path)
        names = {it.name for it in self.ttflist[count:]}
        self.ttflist = [it for it in self.ttflist if it.name not in names or it not in substitutes]

    manager.ttflist += substitutes
    kind._find_fonts_by_props, kind.addfont = find_with_fallbacks, add_over_substitutes
    module._get_font = functools.lru_cache(MAX_OPEN_FONTS)(module._get_font.__wrapped__)
    os.register_at_fork(after_in_child=module._get_font.cache_clear)


def make_substitutes(fonts: list[Any]) -> list[Any]:
    present = {it.name for it in fonts}
    return [
        dataclasses.replace(font, name=name)
        for font in fonts
        for name in map(str.strip, SUBSTITUTES.get(font.name, "").split(","))
        if name and name not in present
    ]


def choose(fonts: list[Any], is_bold: bool) -> list[Any]:
    weight = 700 if is_bold else 400
    upright = [it for it in fonts if it.style == it.stretch == "normal" and it.weight == weight]
    by_name = {it.name: it for it in upright}
    return [by_name[it] for it in FALLBACKS if it in by_name]


def extend_mathtext(module: Any) -> None:
    """A label with `$` in it takes another way to its glyphs."""
    manager, real = module.findfont.__self__, module.UnicodeFonts._get_glyph

    def get_glyph(self: Any, fontname: str, font_class: str, sym: str) -> Any:
        # From Hebrew to Khmer, and the East Asian blocks. Symbols lie between and beyond.
        if len(sym) == 1 and (0x590 <= ord(sym) < 0x1800 or 0x2E80 <= ord(sym) < 0x10000):
            for path in manager._find_fonts_by_props(self.default_font_prop):
                if (font := module.get_font(path)).get_char_index(ord(sym)):
                    self._fonts[font.postscript_name] = font
                    return font, ord(sym), False
        return real(self, fontname, font_class, sym)

    module.UnicodeFonts._get_glyph = get_glyph
