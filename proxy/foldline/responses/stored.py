"""Requests about a stored response or conversation, where Foldline's own record bears on the answer."""

from collections.abc import Sequence

from foldline.codec import jsonio
from foldline.engine.engine import Engine
from foldline.errors import ApiError
from foldline.formats.errors import load_answer
from foldline.formats.responses import endpoints
from foldline.formats.responses.outcome import ResponsesOutcome
from foldline.formats.responses.rounds import RoundMerger
from foldline.responses.background import Background
from foldline.responses.chains import Chains
from foldline.responses.conversations import UpstreamConversations
from foldline.responses.link_notes import LinkNotes
from foldline.responses.listing import response_path
from foldline.store import Store, continuity
from foldline.store.records import Link
from foldline.upstream.caller import Caller
from foldline.upstream.headers import Headers


class StoredResponses:
    """Any id that the client saw can be fetched and deleted, also where recall made one response of several."""

    def __init__(
        self, engine: Engine, chains: Chains, conversations: UpstreamConversations, background: Background
    ) -> None:
        self._engine, self._chains, self._conversations, self._background = engine, chains, conversations, background

    async def serve(
        self, method: str, caller: Caller, parts: Sequence[str], path: str, *, streams: bool
    ) -> tuple[int, Headers, bytes] | str:
        """The whole answer, or else the path to pass the request on to. `parts` are the path's, decoded."""
        account = self._engine.resolver.identify(caller).account
        link = await self._background.find(caller, account, parts[1]) if parts[0] == endpoints.RESPONSES else None
        if method == "DELETE":
            return await self._delete(caller, account, parts, path, link)
        if not link:
            return path
        # Of a response in several rounds, the first has the client's input and the last the outcome.
        meant, notes = _round_ids(link)[0 if parts[-1] == endpoints.INPUT_ITEMS else -1], LinkNotes.of(link)
        path = path if meant == link.id else "/".join([response_path(meant), *path.split("/")[2:]])
        if len(parts) > 2 or method != "GET" or streams or not (notes.is_pending or notes.rounds):
            return path
        status, headers, body = await caller.pass_on("GET", path)
        outcome = ResponsesOutcome.of_body(status, load_answer(status, body))
        await self._background.settle(caller, link, outcome)
        shown = outcome.response
        if shown and notes.rounds:
            shown = RoundMerger(**notes.rounds).response(shown, outcome.output_values)
        return status, headers, body if shown == outcome.response else jsonio.dumps(shown)

    async def _delete(
        self, caller: Caller, account: str, parts: Sequence[str], path: str, link: Link | None
    ) -> tuple[int, Headers, bytes]:
        """Foldline's copy is gone before the client hears that the upstream's is."""
        store, answer = self._engine.store, await caller.pass_on("DELETE", path)
        if answer[0] >= 300 and answer[0] != 404:  # a retry finds it gone upstream
            return answer
        await self._engine.flush()
        if parts[0] == endpoints.RESPONSES:
            root = await store.change(store.sync.delete_response, link.account if link else account, parts[1])
            roots = None if root is None else [root]
        else:
            realm = self._engine.resolver.identify(caller).realm if answer[0] < 300 else None
            roots = await store.change(_delete_conversation, store.sync, account, realm, parts[1])
        self._conversations.known.pop((account, parts[1]), None)
        self._chains.recent.pop((account, parts[1]), None)
        if roots is None:
            raise ApiError(503, "store_unavailable", "Foldline's own copy could not be deleted. Try again.")
        self._engine.maintenance.drop_lineages(set(roots))
        for other in set(_round_ids(link)) - {link.id} if link else ():
            await caller.pass_on("DELETE", response_path(other))
        return answer


def _delete_conversation(store: Store, account: str, realm: str | None, name: str) -> list[str]:
    """With a `realm`, the upstream has let the caller delete it, so what earlier credentials kept of it goes too."""
    accounts = {account, *(continuity.holders(store.database, name, realm) if realm else ())}
    return [root for each in sorted(accounts) for root in store.delete_upstream_conversation(each, name)]


def _round_ids(link: Link) -> list[str]:
    """The upstream's responses that the client saw as this one, in order."""
    saved = LinkNotes.of(link).rounds
    return [*(RoundMerger(**saved).earlier_ids if saved else []), link.upstream_id or link.id]
