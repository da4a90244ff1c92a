"""Making material, apart from the request that first needed it.

A job outlives its client. Requests with the same history share one: in this process by the table of jobs, and across
processes by a lease in the store, which turns into the finished draft.
"""

import asyncio
import copy
import math
import time
from dataclasses import dataclass, field, replace

from cachetools import TTLCache

from foldline.codec import jsonio
from foldline.compaction.fallback import Ladder, Rung
from foldline.compaction.hooks import verdicts
from foldline.compaction.producers import MODEL_FREE
from foldline.context.decision import Need
from foldline.context.fold_point import Folds
from foldline.context.folded_state import Advance, Folded
from foldline.context.history import digest
from foldline.context.notes import Material
from foldline.state.accounting import Cause
from foldline.state.conversations import new_id
from foldline.state.request import Situation
from foldline.store.records import Draft

_LEASE_SECONDS, _RENEW_SECONDS, _POLL_SECONDS = 5, 1.5, 0.05
_DRAFT_SECONDS = 86_400
_JOB_BYTES = 2 << 20  # a full memory, as Python objects


@dataclass(frozen=True, slots=True)
class Product:
    material: Material
    folded: Folded
    fold: bytes
    seconds: float


@dataclass(eq=False)
class Job:
    recipe: str
    fold: bytes
    cause: Cause
    producer: str
    rungs: list[Rung]  # none where no model is called
    has_material: bool = False  # only a little work of Foldline's own is left
    cleared: asyncio.Event = field(default_factory=asyncio.Event)  # the hooks have had their say
    task: "asyncio.Task[Product]" = field(init=False)

    @property
    def is_spent(self) -> bool:
        if not self.task.done():
            return False
        if self.task.cancelled() or self.task.exception():
            return True
        material = self.task.result().material
        # What was begun ahead of need and failed can be tried again.
        return self.cause.need is Need.PREPARE and material.is_empty and bool(material.detail)


def recipe_for(s: Situation, producer: str) -> str:
    settings = s.settings
    choices = [producer, s.comp_hash, settings.summary_model, settings.summary_prompt, settings.budgets.index]
    patterns = [[pattern.pattern for pattern in group] for group in (settings.redact, settings.pins)]
    if s.rejected or s.envelope.output_cap > (s.limit or math.inf):
        # What is made in too little room, or in place of an item that went bad, is not for other requests.
        choices.append(f"{s.rejected} {s.limit}")
    # A common opening says nothing of the instructions that its summary was made under.
    opening = s.history.digest_at((s.history.first_output or 0) + 1)
    return digest(opening, jsonio.dumps([s.tenant, s.view.window_id, choices, patterns])).hex()


class Jobs:
    def __init__(self, ladder: Ladder, cache_bytes: int) -> None:
        self._ladder = ladder
        # A job that is pushed out loses only its memory: its material is in the store.
        self._jobs: TTLCache[tuple[str, bytes], Job] = TTLCache(max(cache_bytes // _JOB_BYTES, 4), 1_800)
        self._running: set[asyncio.Task[Product]] = set()

    def find(self, s: Situation, recipe: str, folds: Folds) -> Job | None:
        jobs = (self._jobs.get((recipe, s.history.digest_at(fold))) for fold in folds.usable)
        return next((job for job in jobs if job and not job.is_spent), None)

    def has_failed(self, recipe: str, fold: bytes) -> bool:
        job = self._jobs.get((recipe, fold))
        return job is not None and job.is_spent

    def start(self, s: Situation, recipe: str, folds: Folds, cause: Cause, producer: str, rungs: list[Rung]) -> Job:
        job = Job(recipe, s.history.digest_at(folds.best), cause, producer, rungs)
        job.task = asyncio.create_task(self._run(job, copy.copy(s), folds))
        job.task.add_done_callback(lambda task: self._ended(job, task))
        self._running.add(job.task)
        self._jobs[recipe, job.fold] = job
        return job

    def _ended(self, job: Job, task: "asyncio.Task[Product]") -> None:
        self._running.discard(task)
        job.cleared.set()
        if task.cancelled() or task.exception():
            self.drop(job)

    def drop(self, job: Job) -> None:
        self._jobs.pop((job.recipe, job.fold), None)

    def clear(self) -> None:
        self._jobs.clear()

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _run(self, job: Job, s: Situation, folds: Folds) -> Product:
        def advance(fold: int) -> Advance:
            return Folded.of(s.view).advanced(s.history, fold, s.settings, s.redact)

        started, fold = time.monotonic(), folds.best
        advancing = asyncio.create_task(asyncio.to_thread(advance, fold))
        try:
            if job.producer in MODEL_FREE:
                material = Material(job.producer, keep=await verdicts.before(s, job.cause, job.producer))
            else:
                fold, material = await self._shared(job, s, folds)
            job.has_material = True
            job.cleared.set()
            advanced = await (advancing if fold == folds.best else asyncio.to_thread(advance, fold))
        finally:
            advancing.cancel()
        return Product(material, advanced.completed(material), s.history.digest_at(fold), time.monotonic() - started)

    async def _shared(self, job: Job, s: Situation, folds: Folds) -> tuple[int, Material]:
        ledger, owner = s.services.ledger, s.trail.conversation
        holder = new_id()
        usable = {s.history.digest_at(fold): fold for fold in folds.usable}
        while True:
            now = time.time()
            lease = Draft(
                recipe=job.recipe,
                fold=job.fold,
                account=s.account,
                conversation=owner.id,
                root=owner.root,
                owner=holder,
                expires_at=now + _LEASE_SECONDS,
            )
            draft = await ledger.change(ledger.store.claim_draft, lease, list(usable), now) or lease
            if draft.material:
                fold = usable[draft.fold]
                try:
                    return fold, Material.load(s.services.seals.unlock(draft.material, s.history.items[:fold]))
                except (ValueError, TypeError):  # another version's
                    draft = lease
            if (draft.owner, draft.fold) == (lease.owner, lease.fold):
                return folds.best, await self._produce(job, s, lease, folds.best)
            job.cleared.set()
            await asyncio.sleep(_POLL_SECONDS)

    async def _produce(self, job: Job, s: Situation, lease: Draft, fold: int) -> Material:
        ledger = s.services.ledger
        renewing = asyncio.create_task(self._renew(s, lease))
        try:
            keep = await verdicts.before(s, job.cause, job.producer)
            job.cleared.set()
            material = replace(await self._ladder.climb_down(s, fold, job.rungs), keep=keep)
            # Steps left out under a limit that is only a guess should be tried again by the next request.
            if not (material.is_empty or (s.overflowed and material.unseen_steps)):
                lease = replace(
                    lease,
                    material=s.services.seals.lock(material.dump(), s.history.items[:fold]),
                    expires_at=time.time() + _DRAFT_SECONDS,
                )
            return material
        finally:
            renewing.cancel()
            await (ledger.commit(lease) if lease.material else ledger.change(ledger.store.release_draft, lease))

    @staticmethod
    async def _renew(s: Situation, lease: Draft) -> None:
        ledger = s.services.ledger
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            await ledger.change(ledger.store.commit, [replace(lease, expires_at=time.time() + _LEASE_SECONDS)])
