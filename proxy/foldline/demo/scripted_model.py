"""The demo's model: a script that fixes a rounding bug.

One move depends on what it is shown. It must quote a sentence that it read at the start, and takes that from its
context alone: if the sentence has been folded away, it asks `foldline_recall`.
"""

import re
from dataclasses import dataclass

from foldline.demo.workspace import FLOAT_REFUND, FLOAT_TAX
from foldline.simulator import shapes
from foldline.simulator.server import Output, SimulatedCall

INSTRUCTIONS = "You are a coding agent. Work in small steps, and run the tests after each change."
USER_MESSAGES = (
    "Invoice INV-2041 is one cent short. Find out why and fix it. Never touch migrations/.",
    "Yes, fix the credit notes too. Then put the approved customer notice in the changelog, word for word.",
)
_NOTICE = re.compile(r'Customer notice: \\?"([^"\\]+)')


@dataclass(frozen=True)
class _Move:
    """One tool call in the script."""

    tool: str
    arguments: dict[str, str]
    finding: str = ""  # what a summary says of it


def _shell(command: str, finding: str = "") -> _Move:
    return _Move("shell", {"command": command}, finding)


def _read(path: str, finding: str = "") -> _Move:
    return _Move("read_file", {"path": path}, finding)


def _edit(path: str, old: str, new: str, finding: str) -> _Move:
    return _Move("edit_file", {"path": path, "old": old, "new": new}, finding)


_EXACT_TAX = "    return (net * rate_for(country)).quantize(CENT, ROUND_HALF_UP)"
_MOVES: tuple[_Move | str, ...] = (
    _shell("pwd"),
    _shell("ticket show INV-2041"),
    _shell("git ls-files"),
    _read("docs/rounding.md", "docs/rounding.md says: no floats, and tax is rounded half up for each line."),
    _shell("pytest -v", "The bug reproduces in test_half_cent_rounds_up."),
    _read("tests/orders.csv", "INV-2041 is 42.50 at 19%, so its tax is exactly 8.075."),
    _read("billing/invoice.py"),
    _read("billing/tax.py", "Cause: line_tax multiplies floats, which rounds 8.075 down."),
    _shell("git log -p -1 billing/tax.py", "It came in with the commit 'Speed up tax with floats'."),
    _edit("billing/tax.py", FLOAT_TAX, _EXACT_TAX, "Fixed line_tax with Decimal and ROUND_HALF_UP."),
    _shell("pytest -v", "The invoice is right now, but a full refund is a cent off."),
    "INV-2041 is fixed: line_tax used floats. Credit notes seem to have the same fault. Shall I fix those too?",
    _shell("grep -rn float billing", "The only other float is in billing/credit.py."),
    _read("billing/credit.py", "refund_line has its own copy of the old formula."),
    _read("tests/orders.csv"),
    _edit("billing/credit.py", FLOAT_REFUND, "    tax = line_tax(net, invoice.country)", "Both use line_tax now."),
    _shell("pytest -v", "All tests pass."),
    _read("CHANGELOG.md"),
    _edit(
        "CHANGELOG.md",
        "## Unreleased\n",
        "## Unreleased\n\n- Tax rounds half up. {notice}\n",
        "The changelog has the notice.",
    ),
    _shell("git diff"),
    _shell("pytest -v"),
    "Invoices and credit notes now round alike, the tests pass, and the changelog has the approved notice.",
)


class ScriptedModel:
    """Plays the script's moves in order, one a request. An instance serves one run."""

    def __init__(self) -> None:
        self._next, self._asked = 0, False
        self._made: dict[str, int] = {}  # each call's place in the script

    async def turn(self, call: SimulatedCall) -> Output:
        move = _MOVES[self._next]
        if isinstance(move, str):
            self._next += 1
            return move
        arguments = move.arguments
        if "{notice}" in arguments.get("new", ""):
            if not (notice := _NOTICE.search(call.text)):
                return self._recall(call)
            arguments = arguments | {"new": arguments["new"].format(notice=notice[1])}
        made = shapes.function_call(move.tool, **arguments)
        self._made[made["call_id"]], self._next = self._next, self._next + 1
        return made

    def _recall(self, call: SimulatedCall) -> Output:
        if self._asked or "foldline_recall" not in call.tool_names:
            return "I no longer have the wording of the customer notice."
        self._asked = True
        return shapes.function_call("foldline_recall", query="Customer notice")

    def summary(self, call: SimulatedCall) -> str:
        """The findings up to the last step that the request shows."""
        last = max((self._made.get(item.get("call_id", ""), 0) for item in call.items), default=0)
        return "\n".join(f"- {move.finding}" for move in _MOVES[: last + 1] if isinstance(move, _Move) and move.finding)
