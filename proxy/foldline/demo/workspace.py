"""The demo's project, held in memory, and the tools that the agent has for it. Nothing touches the disk or runs."""

import difflib
import random

from foldline.simulator.shapes import function_tool

TOOLS = [
    function_tool("shell", "Run a command in the project.", "command"),
    function_tool("read_file", "Read a file.", "path"),
    function_tool("edit_file", "Replace text in a file.", "path", "old", "new"),
]
FLOAT_TAX = "    return Decimal(str(round(float(net) * float(rate_for(country)), 2)))"
FLOAT_REFUND = "    tax = Decimal(str(round(float(net) * float(rate_for(invoice.country)), 2)))"

_RATES = {"AT": 20, "BE": 21, "DE": 19, "DK": 25, "ES": 21, "FR": 20, "IE": 23, "IT": 22, "NL": 21, "PL": 23, "SE": 25}
_PRODUCTS = ("desk lamp", "oak shelf", "wall clock", "floor mat", "coat hook", "tea kettle")

_ROUNDING = """\
# How we round money

Amounts are `Decimal` from the moment that they are parsed. A float may never hold money, not even for one
multiplication: 8.075 is stored as 8.07499…, which rounds the wrong way.

Tax is worked out for each line, and rounded to the cent with halves going up. The invoice's tax is the sum of its
lines' tax. A credit note mirrors the lines that it refunds, so that a full refund always comes to zero.

Issued invoices are legal documents and are never recalculated. A correction is a credit note and a new invoice.

## When the arithmetic changes

Finance must hear of it before the release, and the changelog must carry the notice that Legal approved.
"""
_TICKET = """\
The tax on INV-2041 is a cent short. Legal has approved this wording for when it is fixed.
Customer notice: "Totals may differ by one cent from earlier invoices for the same goods."
"""
_TAX = f'''\
"""Value added tax by country."""

from decimal import ROUND_HALF_UP, Decimal

CENT = Decimal("0.01")
STANDARD_RATES = {{
{"".join(f'    "{country}": Decimal("0.{rate}"),{chr(10)}' for country, rate in _RATES.items())}}}


def rate_for(country: str) -> Decimal:
    if country not in STANDARD_RATES:
        raise LookupError(f"no tax rate for {{country}}")
    return STANDARD_RATES[country]


def line_tax(net: Decimal, country: str) -> Decimal:
{FLOAT_TAX}
'''
_INVOICE = '''\
"""An invoice and its totals."""

from dataclasses import dataclass
from decimal import Decimal

from billing.tax import line_tax


@dataclass(frozen=True)
class Line:
    product: str
    quantity: int
    unit_price: Decimal

    @property
    def net(self) -> Decimal:
        return self.quantity * self.unit_price


@dataclass(frozen=True)
class Invoice:
    number: str
    country: str
    lines: tuple[Line, ...]

    def gross_total(self) -> Decimal:
        return sum(line.net + line_tax(line.net, self.country) for line in self.lines)
'''
_CREDIT = f'''\
"""Credit notes."""

from decimal import Decimal

from billing.invoice import Invoice, Line
from billing.tax import line_tax, rate_for


def refund_line(invoice: Invoice, line: Line) -> Decimal:
    net = line.net
{FLOAT_REFUND}
    return -(net + tax)


def full_refund(invoice: Invoice) -> Decimal:
    return sum(refund_line(invoice, line) for line in invoice.lines)
'''
_TAX_FAILURE = (
    "tests/test_invoice.py::test_half_cent_rounds_up",
    "AssertionError: INV-2041: Decimal('50.57') != Decimal('50.58')",
)
_REFUND_FAILURE = (
    "tests/test_credit.py::test_full_refund_is_zero",
    "AssertionError: INV-2041: Decimal('0.01') != Decimal('0.00')",
)


def _orders() -> str:
    pick = random.Random(0)
    rows = [
        f"{invoice},{product},{pick.randint(1, 9)},{pick.randint(4, 90)}.00"
        for invoice in ("INV-2038,FR", "INV-2039,NL", "INV-2040,SE")
        for product in pick.choices(_PRODUCTS, k=17)
    ]
    return "\n".join(["invoice,country,product,quantity,unit_price", *rows, "INV-2041,DE,desk lamp,1,42.50"])


def _last_commit() -> str:
    added = "\n".join(f"+{line}" for line in _TAX.splitlines())
    return f"commit 4be90c1\nDate:   3 days ago\n\n    Speed up tax with floats\n\n+++ b/billing/tax.py\n{added}"


def _changelog() -> str:
    releases = [
        f"## 1.{11 - at}.0\n\n- Invoices to {land} carry {rate}% tax.\n"
        for at, (land, rate) in enumerate(_RATES.items())
    ]
    return "\n".join(["# Changelog\n\n## Unreleased\n", *releases])


class Workspace:
    """The project's files and the tools that act on them. Test results follow from the files' current text."""

    def __init__(self) -> None:
        self._committed = {
            "CHANGELOG.md": _changelog(),
            "billing/credit.py": _CREDIT,
            "billing/invoice.py": _INVOICE,
            "billing/tax.py": _TAX,
            "docs/rounding.md": _ROUNDING,
            "migrations/0007_store_totals.sql": "ALTER TABLE invoices ADD gross_total NUMERIC(12, 2);\n",
            "tests/orders.csv": _orders(),
        }
        self.files = dict(self._committed)

    def use(self, tool: str, arguments: dict[str, str]) -> str:
        if tool == "shell":
            code, output = self._shell(arguments["command"])
            return f"Exit code: {code}\nOutput:\n{output}"
        path = arguments["path"]
        if tool == "read_file":
            return "\n".join(f"{number:4}  {line}" for number, line in enumerate(self.files[path].splitlines(), 1))
        self.files[path] = self.files[path].replace(arguments["old"], arguments["new"])
        return f"Updated {path}"

    @property
    def failures(self) -> list[tuple[str, str]]:
        """While both round wrongly, a refund still cancels its invoice."""
        if FLOAT_TAX in self.files["billing/tax.py"]:
            return [_TAX_FAILURE]
        return [_REFUND_FAILURE] if FLOAT_REFUND in self.files["billing/credit.py"] else []

    def _shell(self, command: str) -> tuple[int, str]:
        match command.split():
            case ["pytest", *_]:
                return int(bool(self.failures)), self._test_report()
            case ["git", "log", *_]:
                return 0, _last_commit()
            case ["git", "diff"]:
                return 0, "\n".join(line for path in self.files for line in self._diff(path))
            case ["grep", "-rn", word, _]:
                lines = ((path, *line) for path, text in self.files.items() for line in enumerate(text.splitlines(), 1))
                return 0, "\n".join(f"{path}:{at}:{line}" for path, at, line in lines if word in line and ".py" in path)
            case ["ticket", "show", _]:
                return 0, _TICKET
            case ["pwd"]:
                return 0, "/srv/shop"
            case ["git", "ls-files"]:
                return 0, "\n".join([*self.files, "tests/test_credit.py", "tests/test_invoice.py"])
        return 127, f"{command}: command not found"

    def _diff(self, path: str) -> list[str]:
        before, after = self._committed[path].splitlines(), self.files[path].splitlines()
        return list(difflib.unified_diff(before, after, f"a/{path}", f"b/{path}", lineterm=""))

    def _test_report(self) -> str:
        cases = ("invoice.py::test_gross_total", "invoice.py::test_empty_invoice", "credit.py::test_partial_refund")
        tests = [f"tests/test_{case}[{country}]" for case in cases for country in _RATES]
        tests += [_TAX_FAILURE[0], _REFUND_FAILURE[0]]
        failed = dict(self.failures)
        lines = [
            f"{test} {'FAILED' if test in failed else 'PASSED'} [{at * 100 // len(tests):3}%]"
            for at, test in enumerate(tests, 1)
        ]
        lines += [f"FAILED {test} - {error}" for test, error in failed.items()]
        tally = f"{len(failed)} failed, " * bool(failed) + f"{len(tests) - len(failed)} passed"
        return "\n".join([*lines, f"===== {tally} in 0.41s ====="])
