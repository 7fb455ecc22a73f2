"""A comparison as a LaTeX table, which needs only the package booktabs."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence

from carla_rl.compare.groups import Group, by_budget
from carla_rl.compare.renaming import FORMULA
from carla_rl.compare.results import TEST
from carla_rl.compare.scores import style_of
from carla_rl.compare.tables import NumberFormat, describe_episodes, describe_intervals, marked_name

SCORES_IN_A_TABLE = 2  # more would leave the names no room in a column of a two-column paper
SCORE_WIDTH = 6.0  # em
RUNS_WIDTH = 2.5  # em
MAX_UNBROKEN = 13  # characters; a longer word may be broken
MIN_RUNS_FOR_IQM = 4  # below this it is the mean

_PIECE = re.compile(rf".{{1,{MAX_UNBROKEN}}}$|.{{0,{MAX_UNBROKEN - 1}}}(?:[=:_/,]|\.(?!\d|py))|.{{{MAX_UNBROKEN}}}")

_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # or it would be an argument of the \\ before it
    "*": "{*}",
    '"': "''",
    "²": "$^2$",
    "³": "$^3$",
    "×": r"$\times$",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "−": "$-$",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "ł": r"\l{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c\u0327", "`'^~=u.\"rvc", strict=True))
_GREEK = {
    **{letter: name for name, letter in (("lambda", "λ"), ("Lambda", "Λ"), ("mu", "\N{MICRO SIGN}"))},
    **{letter: unicodedata.name(letter).split()[-1].lower() for letter in "αβγδεζηθικμνξπρστυφχψω"},
    **{letter: unicodedata.name(letter).split()[-1].title() for letter in "ΓΔΘΞΠΣΦΨΩ"},
}


def escape(text: str) -> str:
    """Gives ASCII, which every engine compiles. A character that pdfLaTeX has no glyph for becomes its code point."""
    return "".join(map(_escape_character, unicodedata.normalize("NFC", re.sub(r"\s+", " ", text))))


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character in _GREEK:
        return f"$\\{_GREEK[character]}$"
    if character.isascii() and character.isprintable():
        return character
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return f"{{[}}U+{ord(character):04X}]"


def as_latex(groups: Sequence[Group], scores: Sequence[str], name: str) -> str:
    """A `table` for every two scores, labelled tab:NAME, tab:NAME-2 and so on."""
    label = "tab:" + re.sub(r"[^A-Za-z0-9]+", "-", name)
    lines = [r"% Written by `carla-rl compare`. It needs \usepackage{booktabs}."]
    for number, start in enumerate(range(0, len(scores), SCORES_IN_A_TABLE), 1):
        caption = _caption(groups) if number == 1 else rf"Further scores of the runs in Table~\ref{{{label}}}."
        lines += [
            r"\begin{table}",
            r"\centering\small\setlength{\belowcaptionskip}{1ex}\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{caption}}}",
            rf"\label{{{label if number == 1 else f'{label}-{number}'}}}",
            *_tabular(groups, scores[start : start + SCORES_IN_A_TABLE]),
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def _has_iqm(groups: Sequence[Group]) -> bool:
    return any(len(group.results) >= MIN_RUNS_FOR_IQM for group in groups)


def _caption(groups: Sequence[Group]) -> str:
    sentences = [*describe_episodes(groups), *_describe_training(groups)]
    if _has_iqm(groups):
        sentences.append("IQM is the interquartile mean.")
    elif any(len(group.results) > 1 for group in groups):
        sentences.append(f"Entries are means, which equal the interquartile means below {MIN_RUNS_FOR_IQM} runs.")
    formulas = {formula for group in groups for formula in group.formulas}
    return _text(" ".join([*sentences, *describe_intervals(groups)]), formulas, may_break=True)


def _describe_training(groups: Sequence[Group]) -> list[str]:
    sentences = []
    others = [group.name for group in groups if group.split != TEST or not all(each.is_best for each in group.results)]
    if len(others) < len(groups):
        exceptions = f", except for {_joined(others)}" if others else ""
        sentences.append(f"A run's score is that of its best checkpoint on validation{exceptions}.")
    budgets = list(by_budget(groups).items())
    if budgets:
        exceptions = " and ".join(f"{steps:,} for {_joined(names)}" for steps, names in budgets[1:])
        is_known = sum(len(names) for _, names in budgets) == len(groups)
        subject = "Training" if is_known else "Where recorded, training"
        sentences.append(f"{subject} took about {budgets[0][0]:,} steps{exceptions and ', but '}{exceptions}.")
    return sentences


def _joined(names: Sequence[str]) -> str:
    """With semicolons, as a name may hold commas."""
    return " and ".join(filter(None, ("; ".join(names[:-1]), names[-1])))


def _tabular(groups: Sequence[Group], scores: Sequence[str]) -> list[str]:
    """The names get the width that they need, or else what the other columns leave of the line."""
    is_mixed = len({group.split for group in groups}) > 1
    names = [_text(marked_name(group, is_mixed), group.formulas, may_break=True) for group in groups]
    forms = {score: NumberFormat(groups, score) for score in scores}
    headings = [rf"\score{{{_text(style_of(score).label, may_break=True)}}}{{}}" for score in scores]
    taken = rf"{RUNS_WIDTH + SCORE_WIDTH * len(scores):g}em-{2 + 2 * len(scores)}\tabcolsep"
    unwrapped = "".join(rf"\hbox{{{name}}}" for name in ("Method", *names))
    lines = [
        rf"\sbox0{{\vbox{{{unwrapped}}}}}",
        rf"\edef\namewidth{{\the\dimexpr\linewidth-{taken}\relax}}",
        r"\ifdim\wd0<\namewidth\edef\namewidth{\the\wd0}\fi",
        r"\def\method#1{\parbox[t]{\namewidth}{\raggedright\strut#1\strut}}",
        rf"\def\score#1#2{{\parbox[t]{{{SCORE_WIDTH:g}em}}{{\centering\strut#1\strut\par\scriptsize#2\par}}}}",
        rf"\begin{{tabular}}{{@{{}}lc{'c' * len(scores)}@{{}}}}",
        r"\toprule",
        _row(["Method", rf"\makebox[{RUNS_WIDTH:g}em]{{Runs}}", *headings]),
    ]
    for panel in ("Mean", "IQM") if _has_iqm(groups) else ("Mean",):
        lines.append(r"\midrule")
        if _has_iqm(groups):
            lines.append(_row([rf"\multicolumn{{{2 + len(scores)}}}{{@{{}}l}}{{\emph{{{panel}}}}}"]))
        for group, name in zip(groups, names, strict=True):
            cells = [_cell(group, score, forms[score], panel) for score in scores]
            lines.append(_row([rf"\method{{{name}}}", str(len(group.results)), *cells]) + r" \addlinespace[2pt]")
    return [*lines, r"\bottomrule", r"\end{tabular}"]


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _cell(group: Group, score: str, form: NumberFormat, panel: str) -> str:
    estimate = group.estimates.get(score)
    if estimate is None:
        return "--"
    value = estimate.mean if panel == "Mean" else estimate.iqm
    interval = estimate.interval if panel == "Mean" else estimate.iqm_interval
    below = f"[${form.number(interval[0])}$, ${form.number(interval[1])}$]" if interval else ""
    return rf"\score{{${form.number(value)}$}}{{{below}}}"


def _text(text: str, formulas: Collection[str] = (), may_break: bool = False) -> str:
    """Escapes all but the `formulas`. With `may_break`, a line can end within a long word."""
    parts = []
    for part in FORMULA.split(text):
        if part in formulas:
            parts.append(part)
        elif may_break:
            words = re.split(r"\s+", unicodedata.normalize("NFC", part))
            parts.append(" ".join(r"\allowbreak{}".join(map(escape, _PIECE.findall(word))) for word in words))
        else:
            parts.append(escape(part))
    return "".join(parts)
