"""Shadow mode: decide and compact as policy would, then send the request as it came."""

from dataclasses import replace

from foldline.context.view import View
from foldline.policy import Quota, Settings
from foldline.state.prompt import Prompt
from foldline.state.request import Request


def enforced(settings: Settings) -> Settings:
    """The settings that really apply. In shadow mode no model or hook is called, and nothing is refused."""
    if not settings.shadow:
        return settings
    inert = {"producer": "baseline", "hooks": (), "quota": Quota(), "deny": False, "refuse_ungoverned": False}
    return settings.model_copy(update=inert | {"locked": ("manual",) * settings.locks("manual")})


def without_effects(request: Request) -> Request:
    """Its checkpoints are kept apart from live ones."""
    resolved, tenant = replace(request.resolved, settings=enforced(request.settings)), f"{request.tenant}-shadow"
    return replace(
        request,
        resolved=resolved,
        tenant=tenant,
        shadowed_producer=request.settings.producer,
        shadowed_quota=request.settings.quota,
        allows_recall=False,
    )


def untouched(prompt: Prompt) -> Prompt:
    """The client's own history, which remembers what would have been sent in its place."""
    request = replace(prompt.request, can_rewrite=False)
    return Prompt(request, View(request.history), is_rough=True, unsaved=prompt.unsaved, would_be=prompt)
