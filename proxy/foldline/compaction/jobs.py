"""Run a producer apart from the request that first needed it.

A job outlives its client. Requests with the same history share one: in this process by the table of jobs, and across
processes by a lease in the store, which turns into the finished *draft*. A draft is encrypted under the items that it
covers, so the store holds nothing readable of a conversation that has no checkpoint yet.
"""

import asyncio
import time
from dataclasses import dataclass, field, replace

from cachetools import TTLCache

from foldline.codec import encryption, jsonio
from foldline.compaction.fallback import Candidate, Fallback
from foldline.compaction.hooks.verdicts import Hooks
from foldline.context.decision import Decision, Need
from foldline.context.fold_point import FoldPoints
from foldline.context.folded_state import FoldedState, PendingFold
from foldline.context.history import History, digest
from foldline.context.memory.reading import Reading
from foldline.context.notes import ProducerOutput
from foldline.context.stand_in import ReplacementInput
from foldline.formats import steps
from foldline.formats.items import Kind
from foldline.state.conversations import new_id
from foldline.state.prompt import Prompt
from foldline.store.async_store import AsyncStore
from foldline.store.records import Draft

_MEMORY_KEY_MARKER = 4_000  # hashed into a job's key; released stores' drafts are found only with this value
_LEASE_SECONDS, _RENEW_SECONDS, _POLL_SECONDS = 5, 1.5, 0.05
_DRAFT_SECONDS = 86_400
_MEMORY_BYTES = 2 << 20  # a full one, as Python objects
_READING_BYTES = 400  # for each token of the budget for files in hand
_FEWEST_JOBS = 4


@dataclass(frozen=True, slots=True)
class JobResult:
    """All that a checkpoint is built from."""

    output: ProducerOutput
    folded: FoldedState
    fold: bytes  # the digest that `folded` reaches
    seconds: float


@dataclass(eq=False)
class Job:
    """The work of folding one history up to one point, under one recipe."""

    recipe: str
    fold: bytes
    decision: Decision
    producer: str  # as policy names it
    candidates: list[Candidate]
    is_waiting_for_model: bool
    read_ahead: tuple[Reading, bytes, int] | None = None  # with the digest and the position that it reaches
    weight: int = _MEMORY_BYTES
    hook_wait_over: asyncio.Event = field(default_factory=asyncio.Event)
    task: "asyncio.Task[JobResult]" = field(init=False)

    def take_reading(self, history: History) -> Reading | None:
        """Only one request gets it, since that one will add to it."""
        ahead, self.read_ahead = self.read_ahead, None
        return ahead[0] if ahead and history.position(*ahead[1:]) == ahead[2] else None

    @property
    def has_failed(self) -> bool:
        if not self.task.done():
            return False
        if self.task.cancelled() or self.task.exception():
            return True
        output = self.task.result().output
        # What was begun ahead of need and came to nothing can be tried again.
        return self.decision.need is Need.PREPARE and output.is_empty and bool(output.detail)


def recipe_for(prompt: Prompt, producer: str, limit: int | None) -> str:
    """A hash of all that a job's result depends on, besides the items that it folds."""
    request, settings = prompt.request, prompt.request.settings
    choices = [
        producer,
        request.compaction_family,
        settings.summary_model,
        settings.summary_prompt,
        _MEMORY_KEY_MARKER * settings.budgets.remembers,
    ]
    if prompt.rejected_checkpoint or (limit and request.envelope.output_cap > limit):
        # What is made in too little room, or in place of an item that went bad, is not for other requests.
        choices.append(f"{prompt.rejected_checkpoint} {limit}")
    patterns = [[pattern.pattern for pattern in group] for group in (settings.redact, settings.pins)]
    opening = request.history.digest_at((request.history.first_output or 0) + 1)
    return digest(opening, jsonio.dumps([request.tenant, prompt.view.checkpoint_id, choices, patterns])).hex()


class Jobs:
    """The jobs that are running or ready."""

    def __init__(self, fallback: Fallback, hooks: Hooks, store: AsyncStore, cache_bytes: int) -> None:
        self._fallback, self._hooks, self._store = fallback, hooks, store
        # A job that is pushed out loses only its memory, since its draft is in the store.
        room = max(cache_bytes, _FEWEST_JOBS * _MEMORY_BYTES)
        self._jobs: TTLCache[tuple[str, bytes], Job] = TTLCache(
            room, 1_800, getsizeof=lambda job: min(job.weight, room // _FEWEST_JOBS)
        )
        self._running: set[asyncio.Task[JobResult]] = set()

    def find(self, history: History, recipe: str, folds: FoldPoints) -> Job | None:
        jobs = (self._jobs.get((recipe, history.digest_at(fold))) for fold in folds.usable)
        return next((job for job in jobs if job and not job.has_failed), None)

    def has_failed(self, recipe: str, fold: bytes) -> bool:
        job = self._jobs.get((recipe, fold))
        return job is not None and job.has_failed

    def start(self, job: Job, prompt: Prompt, folds: FoldPoints, layout: ReplacementInput) -> Job:
        job.weight += _READING_BYTES * layout.space.budget("in_hand") * job.is_waiting_for_model
        job.task = asyncio.create_task(self._run(job, prompt, folds, layout))
        job.task.add_done_callback(lambda task: self._ended(job, task))
        self._running.add(job.task)
        self._jobs[job.recipe, job.fold] = job
        return job

    def _ended(self, job: Job, task: "asyncio.Task[JobResult]") -> None:
        self._running.discard(task)
        job.hook_wait_over.set()
        if task.cancelled() or task.exception():
            self.drop(job)

    def drop(self, job: Job) -> None:
        self._jobs.pop((job.recipe, job.fold), None)

    def clear(self) -> None:
        self._jobs.clear()

    async def wait(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await self.wait()

    async def _run(self, job: Job, prompt: Prompt, folds: FoldPoints, layout: ReplacementInput) -> JobResult:
        """While the producer runs, the memory is brought up to the fold, and the newest items are read for it."""
        request, started, reads_ahead = prompt.request, time.monotonic(), job.is_waiting_for_model

        def advance(fold: int) -> PendingFold:
            pending = FoldedState.of(prompt.view).advanced(request.history, fold, request.settings, request.redact)
            if reads_ahead and fold == folds.best:
                reading, end = layout.reading(pending.folded), max(steps.settled(request.history.items), fold)
                reading.set_aside()
                job.read_ahead = reading, request.history.digest_at(end), end
            return pending

        advancing = asyncio.create_task(asyncio.to_thread(advance, folds.best))
        try:
            if job.is_waiting_for_model:
                fold, output = await self._shared(job, prompt, folds)
            else:
                fold, output = folds.best, await self._produce(job, prompt, folds.best)
            job.is_waiting_for_model = False
            job.hook_wait_over.set()
            pending = await (advancing if fold == folds.best else asyncio.to_thread(advance, fold))
        finally:
            advancing.cancel()
        return JobResult(output, pending.completed(output), request.history.digest_at(fold), time.monotonic() - started)

    async def _produce(self, job: Job, prompt: Prompt, fold: int) -> ProducerOutput:
        keep = await self._hooks.ask(prompt, job.decision, job.producer)
        job.hook_wait_over.set()
        return replace(await self._fallback.produce(prompt, fold, job.candidates), keep=keep)

    async def _shared(self, job: Job, prompt: Prompt, folds: FoldPoints) -> tuple[int, ProducerOutput]:
        """Takes a finished draft, waits for another process's, or takes the lease and makes one."""
        history, holder = prompt.request.history, new_id()
        usable = {history.digest_at(fold): fold for fold in folds.usable}
        while True:
            now = time.time()
            lease = Draft(job.recipe, job.fold, **prompt.request.owner, owner=holder, expires_at=now + _LEASE_SECONDS)
            draft = await self._store.change(self._store.sync.claim_draft, lease, list(usable), now) or lease
            if draft.material:
                fold = usable[draft.fold]
                try:
                    data = encryption.decrypt(
                        jsonio.loads(draft.material), self._store.sync.secret, _key(history, fold)
                    )
                    return fold, ProducerOutput.load(data, history.format)
                except (ValueError, TypeError):  # another version's
                    draft = lease
            if (draft.owner, draft.fold) == (lease.owner, lease.fold):
                return folds.best, await self._produce_under(lease, job, prompt, folds.best)
            job.hook_wait_over.set()
            await asyncio.sleep(_POLL_SECONDS)

    async def _produce_under(self, lease: Draft, job: Job, prompt: Prompt, fold: int) -> ProducerOutput:
        store, renewing = self._store, asyncio.create_task(self._renew(lease))
        try:
            output = await self._produce(job, prompt, fold)
            # Steps left out under a limit that is only a guess should be tried again by the next request.
            if not (output.is_empty or (prompt.ceiling and output.unseen_steps)):
                text = encryption.encrypt(output.dump(), store.sync.secret, _key(prompt.request.history, fold))
                lease = replace(lease, material=jsonio.dumps(text), expires_at=time.time() + _DRAFT_SECONDS)
            return output
        finally:
            renewing.cancel()
            await (store.commit(lease) if lease.material else store.change(store.sync.release_draft, lease))

    async def _renew(self, lease: Draft) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            await self._store.change(self._store.sync.commit, [replace(lease, expires_at=time.time() + _LEASE_SECONDS)])


def _key(history: History, fold: int) -> bytes:
    """Unlike a history's digest, this is never stored."""
    return digest(*(item.fingerprint for item in history.items[:fold] if item.kind is not Kind.REASONING))
