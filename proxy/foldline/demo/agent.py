"""One agent does one task twice: straight against the simulated model, then through the real proxy and store.

Every figure shown is what the simulated model counted in the requests that reached it.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from foldline import logs
from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.console import terminal
from foldline.demo.scripted_model import INSTRUCTIONS, USER_MESSAGES, ScriptedModel
from foldline.demo.workspace import TOOLS, Workspace
from foldline.engine.engine import Engine
from foldline.policy import load_policy
from foldline.replay.local_proxy import HistoryClient, client_of, proxy_for
from foldline.server.process import until_stopped
from foldline.simulator import shapes
from foldline.simulator.billing import text_of
from foldline.simulator.server import SimulatedCall, Simulator

WINDOW = 4_000
_FIELDS = {"model": "simulated-model", "instructions": INSTRUCTIONS, "tools": TOOLS}
_COLUMNS = ("step>", "the agent~", "tokens without", "with Foldline", "")
_BAR = 12


@dataclass
class _Step:
    """One request by the agent, and what it did with the answer."""

    action: str
    calls: list[SimulatedCall]  # what the model got for it; more than one if it used recall

    @property
    def checkpoint(self) -> str:
        """The message that the model got and the user never wrote."""
        texts = (text_of(item) for item in self.calls[0].items if item.get("role") == "user")
        return next((text for text in texts if text not in USER_MESSAGES), "")


@dataclass
class _Run:
    """One attempt at the task. It ends at the first error."""

    steps: list[_Step] = field(default_factory=list)
    workspace: Workspace = field(default_factory=Workspace)
    error: str = ""

    @property
    def finished(self) -> bool:
        return not self.error and not self.workspace.failures and "half up" in self.workspace.files["CHANGELOG.md"]


def _simulator() -> Simulator:
    model = ScriptedModel()
    return Simulator(model.turn, model.summary, WINDOW)


async def run_demo(*, ui: bool, store: str | None, show_checkpoint: bool) -> bool:
    """Whether the agent finished through Foldline."""
    logs.configure("error")
    async with _simulator() as model, client_of(model.url) as client:
        alone = await _work(client, model)
    async with _simulator() as model, proxy_for(model, load_policy("default"), store) as proxy:
        async with client_of(proxy.url) as client:
            proxied = await _work(client, model, proxy.engine)
            _report(alone, proxied, await client.compactions(proxy))
        if show_checkpoint:
            terminal.say("\nThe last checkpoint, as the model got it:\n", style="bold")
            terminal.say(proxied.steps[-1].checkpoint)
        if store:
            terminal.say(f"\nThe store is kept. To look into it: foldline list --store {shlex.quote(store)}")
        if ui:
            await until_stopped(lambda: terminal.say(f"\nDashboard, until Ctrl-C: {proxy.dashboard_url}"))
    return proxied.finished


async def _work(client: HistoryClient, model: Simulator, engine: Engine | None = None) -> _Run:
    """The agent: it sends its whole history at each step, and knows nothing of windows."""
    run, history = _Run(), list[Json]()
    for message in USER_MESSAGES:
        history.append(shapes.user(message))
        while history[-1].get("role") != "assistant":
            earlier = len(model.calls)
            response = await client.respond(_FIELDS, [jsonio.dumps(item) for item in history])
            calls = [call for call in model.calls[earlier:] if call.purpose != "summary"]
            if error := response.get("error"):
                run.steps += [_Step("", calls)] if calls else []
                run.error = error["code"] or error["message"]
                return run
            history += response["output"]
            run.steps.append(_Step(_act(history, run.workspace), calls))
            if engine:  # a real model's steps leave time for this; here it keeps the run the same on every machine
                await engine.wait_for_summaries()
    return run


def _act(history: list[Json], workspace: Workspace) -> str:
    """Run the tool that the model asked for, if any, and say what was done."""
    asked = history[-1]
    if asked["type"] != "function_call":
        return "answer the user"
    arguments = jsonio.loads(asked["arguments"].encode())
    history.append(shapes.function_output(asked, workspace.use(asked["name"], arguments)))
    if asked["name"] != "shell":
        return f"{asked['name'].removesuffix('_file')} {arguments['path']}"
    outcome = (": fails" if workspace.failures else ": passes") if "pytest" in arguments["command"] else ""
    return " ".join(arguments["command"].split()[:3]) + outcome


def _report(alone: _Run, proxied: _Run, compactions: int) -> None:
    terminal.say(f"An agent fixes a rounding bug, with a window of {WINDOW:,} tokens.", style="bold")
    terminal.say("The proxy and its store are real. The model and the project are simulated.\n")
    terminal.table(_COLUMNS, _rows(alone, proxied))
    terminal.say(f"\nWithout Foldline: {_outcome(alone)}.")
    peak = max((call.tokens for step in proxied.steps for call in step.calls), default=0)
    terminal.say(f"With Foldline: {_outcome(proxied)}, with {compactions} compactions and at most {peak:,} tokens.")
    if proxied.finished and any(len(step.calls) > 1 for step in proxied.steps):
        terminal.say("The notice had been folded away. The model recalled it, unseen by the agent.")


def _outcome(run: _Run) -> str:
    if run.finished:
        return f"finished in {len(run.steps)} steps"
    return f"stopped at step {len(run.steps)} with {run.error or 'the task unfinished'}"


def _rows(alone: _Run, proxied: _Run) -> Iterator[list[terminal.Cell]]:
    checkpoint = ""
    for number, (direct, step) in enumerate(zip_longest(alone.steps, proxied.steps), 1):
        notes = []
        if step and step.checkpoint != checkpoint:
            checkpoint = step.checkpoint
            notes.append("compacted")
        if step and len(step.calls) > 1:
            notes.append("recall")
        sizes = _tokens(direct, "yellow"), _tokens(step, "green")
        yield [str(number), (step or direct).action, *sizes, (", ".join(notes), "cyan")]


def _tokens(step: _Step | None, colour: str) -> terminal.Cell:
    if not step:
        return ""
    call = step.calls[0]
    if call.refusal:
        return f"{call.tokens:5,} overflow", "bold red"
    return f"{call.tokens:5,} {'#' * round(_BAR * call.tokens / WINDOW)}", colour
