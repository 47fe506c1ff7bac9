"""Fits the vector functions' polynomials and writes src/math/coefficients.rs.

Needs mpmath. Each fit's largest weighted error is printed, in units of 2^-precision.
"""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp  # type: ignore[import-untyped]
from mpmath import mpf as Real

mp.mp.prec = 200

Curve = Callable[[Real], Real]
Samples = list[tuple[Real, Real, Real]]

SINGLE, DOUBLE = 24, 53
ERF_TABLE_END = Real(17) / 4


@dataclass(frozen=True)
class Fit:
    """A polynomial near `curve`, where an error of 1 changes the result by `weight` of itself."""

    name: str
    doc: str
    curve: Curve
    weight: Curve
    interval: tuple[float, float]
    degrees: tuple[int, int]
    single_interval: tuple[float, float] | None = None


def rounded(value: Real, precision: int) -> Real:
    with mp.workprec(precision):
        return +value


def sample(curve: Curve, weight: Curve, low: Real, high: Real, count: int) -> Samples:
    """Evaluates at Chebyshev's points, which avoid the ends and crowd near them."""
    angles = (mp.pi * (index + 0.5) / count for index in range(count))
    points = (low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles)
    return [(x, curve(x), abs(weight(x))) for x in points]


def errors(samples: Samples, coefficients: Sequence[Real]) -> list[Real]:
    descending = list(reversed(coefficients))
    return [(mp.polyval(descending, x) - y) * weight for x, y, weight in samples]


def peaks(values: Sequence[Real], count: int) -> list[int]:
    """The places of up to `count` large values whose signs alternate."""
    places = [0]
    for place, value in enumerate(values):
        if value * values[places[-1]] < 0:
            places.append(place)
        elif abs(value) > abs(values[places[-1]]):
            places[-1] = place
    while len(places) > count:
        least = min(range(len(places)), key=lambda at: abs(values[places[at]]))
        if len(places) > count + 1 and 0 < least < len(places) - 1:
            before, after = (abs(values[places[least + side]]) for side in (-1, 1))
            first = least - 1 if before < after else least
            del places[first : first + 2]
        else:
            del places[0 if abs(values[places[0]]) < abs(values[places[-1]]) else -1]
    return places


def minimax(samples: Samples, degree: int) -> list[Real]:
    """Remez's exchange, over the samples."""
    places = [(len(samples) - 1) * step // (degree + 1) for step in range(degree + 2)]
    while True:
        chosen = [samples[place] for place in places]
        rows = [
            [x**power for power in range(degree + 1)] + [(-1) ** row / weight]
            for row, (x, _, weight) in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(rows, [y for _, y, _ in chosen])
        found = errors(samples, coefficients)
        places = peaks(found, degree + 2)
        if len(places) < degree + 2 or max(map(abs, found)) < 1.02 * abs(level):
            return list(coefficients)


def fit_rounded(samples: Samples, degree: int, precision: int) -> list[Real]:
    """Rounds the coefficients from the lowest, and lets the higher ones make up for each."""
    coefficients = []
    for remaining in reversed(range(degree + 1)):
        lowest = rounded(minimax(samples, remaining)[0], precision)
        coefficients.append(lowest)
        samples = [(x, (y - lowest) / x, abs(weight * x)) for x, y, weight in samples]
    return coefficients


def fit_reported(name: str, samples: Samples, degree: int, precision: int) -> list[Real]:
    # Higher terms cannot make up for a lower one across zero, and long polynomials gain little.
    if samples[0][0] < 0 or precision == DOUBLE:
        coefficients = [rounded(value, precision) for value in minimax(samples, degree)]
    else:
        coefficients = fit_rounded(samples, degree, precision)
    error = max(map(abs, errors(samples, coefficients))) * 2**precision
    print(f"{name}, {precision} bits, degree {degree}: {float(error):.2g}")
    return coefficients


def odd_fit(name: str, function: Curve, end: float, degrees: tuple[int, int]) -> Fit:
    return Fit(
        name.upper(),
        f"`{name}(x) = x + x^3 P(x^2)` for `|x|` up to {end}.",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        (0, end**2),
        degrees,
    )


def tail_fit(
    name: str, function: Curve, interval: tuple[float, float], degrees: tuple[int, int]
) -> Fit:
    low, high = interval
    return Fit(
        name.upper(),
        f"`{name.split('_')[0]}(x) = x + x^2 P(x)` for `x` in `[{low}, {high}]`.",
        lambda x: (function(x) - x) / x**2,
        lambda x: x**2 / function(x),
        interval,
        degrees,
    )


FITS = [
    Fit(
        "EXP",
        "`exp(x) = 1 + x P(x)` for `|x|` up to `ln(2) / 2`.",
        lambda x: mp.expm1(x) / x,
        lambda x: x / mp.exp(x),
        (-0.3467, 0.3467),
        (4, 10),
    ),
    Fit(
        "EXP_FINE",
        "As [`EXP`], but only across one of the [`OCTAVE`]'s steps.",
        lambda x: mp.expm1(x) / x,
        lambda x: x / mp.exp(x),
        (-0.0434, 0.0434),
        (2, 7),
        single_interval=(-0.0217, 0.0217),
    ),
    tail_fit("expm1", mp.expm1, (-0.3467, 0.3467), (4, 10)),
    tail_fit("log1p", mp.log1p, (-0.25, 0.5), (7, 19)),
    tail_fit("log1p_unit", mp.log1p, (0, 1), (7, 19)),
    Fit(
        "ATANH_TAIL",
        "`2 atanh(x) = 2 x + 2 x^3 / 3 + x^5 P(x^2)` for `|x|` up to 0.2.",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: z**2 / 2,
        (0, 0.04),
        (2, 8),
    ),
    odd_fit("sin", mp.sin, 0.8, (2, 5)),
    Fit(
        "COS",
        "`cos(x) = 1 + x^2 P(x^2)` for `|x|` up to 0.8.",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        (0, 0.64),
        (3, 6),
    ),
    odd_fit("tan", mp.tan, 0.8, (6, 14)),
    odd_fit("asin", mp.asin, 0.5, (4, 11)),
    odd_fit("atan", mp.atan, 1, (7, 19)),
    odd_fit("sinh", mp.sinh, 1, (2, 6)),
    Fit(
        "ERF_NEAR",
        "`erf(x) = x + x P(x^2)` for `|x|` up to 1.",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        (0, 1),
        (5, 11),
    ),
    Fit(
        "ERF_FAR",
        "`erf(1 + x) = 1 - exp(P(x))` for `x` from 0 to 3, or to 5 in `f64`.",
        lambda x: mp.log(mp.erfc(1 + x)),
        lambda x: mp.erfc(1 + x),
        (0, 5),
        (5, 16),
        single_interval=(0, 3),
    ),
]


def literal(value: Real, precision: int) -> str:
    """The shortest decimal that reads back as `value`."""
    decimals = (f"{float(value):.{digits}e}" for digits in range(17))
    return next(text for text in decimals if rounded(Real(text), precision) == value)


def listed(label: str, literals: Sequence[str]) -> str:
    """A line or more with an array, for the inside of an item."""
    text = f"{label}&[{', '.join(literals)}],"
    return textwrap.fill(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 8)


def array(label: str, values: Sequence[Real], precision: int) -> str:
    return listed(label, [literal(value, precision) for value in values])


def item(doc: str, lines: Sequence[str]) -> str:
    """rustfmt would give each number a line of its own."""
    return "\n".join([f"/// {doc}", "#[rustfmt::skip]", *lines])


def constant(name: str, doc: str, single: Sequence[Real], double: Sequence[Real]) -> str:
    fields = [array("single: ", single, SINGLE), array("double: ", double, DOUBLE)]
    return item(doc, [f"pub const {name}: Terms = Terms {{", *fields, "};"])


def polynomial(fit: Fit) -> str:
    intervals = (fit.single_interval or fit.interval, fit.interval)
    lists = []
    for index, precision in enumerate((SINGLE, DOUBLE)):
        degree, (low, high) = fit.degrees[index], intervals[index]
        samples = sample(fit.curve, fit.weight, Real(low), Real(high), 16 * degree + 64)
        lists.append(fit_reported(fit.name, samples, degree, precision))
    return constant(fit.name, fit.doc, *lists)


def erf_piece(centre: Real, reach: Real, degree: int) -> list[Real]:
    """The polynomial for `erf(centre + x)`. The first piece has no constant term."""
    name = f"erf near {float(centre)}"
    if centre == 0:
        samples = sample(lambda x: mp.erf(x) / x, lambda x: x / mp.erf(x), centre, reach, 64)
        return [Real(0), *fit_reported(name, samples, degree - 1, SINGLE)]
    samples = sample(
        lambda x: mp.erf(centre + x),
        lambda x: 1 / mp.erf(centre + x),
        -reach,
        reach,
        64,
    )
    return fit_reported(name, samples, degree, SINGLE)


def erf_table(pieces: int, degree: int) -> str:
    width = ERF_TABLE_END / pieces
    rows = [erf_piece(piece * width, width * 0.5001, degree) for piece in range(pieces)]
    columns = [array("", column, SINGLE) for column in zip(*rows, strict=True)]
    head = f"pub const ERF_{pieces}: Piecewise = Piecewise {{ width: {float(width)}, terms: &["
    return item(f"`erf` in {pieces} pieces.", [head, *columns, "] };"])


def pieces_of(value: Real, widths: Sequence[int]) -> list[Real]:
    """Numbers with this many bits each, whose sum is near `value`."""
    pieces: list[Real] = []
    for width in widths:
        pieces.append(rounded(value - sum(pieces), width))
    return pieces


def split(name: str, doc: str, value: Real, single: list[int], double: list[int]) -> str:
    return constant(name, doc, pieces_of(value, single), pieces_of(value, double))


def octave() -> str:
    single, double = (
        [rounded(2 ** (Real(step) / count), precision) for step in range(count)]
        for count, precision in ((16, SINGLE), (8, DOUBLE))
    )
    return constant("OCTAVE", "`2^x` at even steps from 0 to 1, filling 512 bits.", single, double)


def two_over_pi() -> str:
    count = 20
    with mp.workprec(64 * count + 64):
        bits = int(mp.ldexp(2 / mp.pi, 64 * (count - 1)))
    words = (f"{bits >> 64 * index & (1 << 64) - 1:#018x}" for index in reversed(range(count)))
    head = f"pub const TWO_OVER_PI: &[u64; {count}] ="
    body = listed("", list(words)).removesuffix(",") + ";"
    return item("The bits of `2 / pi`, from one word before the point.", [head, body])


def main() -> None:
    short = "as a sum whose leading terms are short enough to multiply exactly."
    whole = "as a sum."
    items = [
        "//! Written by `tools/fit_polynomials.py`. Polynomials begin with their constant term.",
        "#![allow(clippy::approx_constant)]",
        "use super::{Piecewise, Terms};",
        *map(polynomial, FITS),
        octave(),
        erf_table(8, 7),
        erf_table(16, 5),
        split("LN_2", f"`ln(2)`, {short}", mp.log(2), [15, SINGLE], [41, DOUBLE]),
        # The second terms end at the last place of a reduced angle, so taking them away is exact.
        split(
            "HALF_PI_SHORT",
            f"`pi / 2`, {short}",
            mp.pi / 2,
            [12, 7, 12, 24],
            [33, 20, 33, 53],
        ),
        split("HALF_PI", f"`pi / 2`, {whole}", mp.pi / 2, [SINGLE] * 3, [DOUBLE] * 3),
        split("TWO_THIRDS", f"`2 / 3`, {whole}", Real(2) / 3, [SINGLE] * 2, [DOUBLE] * 2),
        two_over_pi(),
    ]
    path = Path(__file__).parent.parent / "src/math/coefficients.rs"
    path.write_text("\n\n".join(items) + "\n")


if __name__ == "__main__":
    main()
