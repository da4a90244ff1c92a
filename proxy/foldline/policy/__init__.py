"""The operator's decisions.

`settings` is what applies to one request, and `document` the file that states it. `loading` reads a file, `source`
keeps up with it, and `policy` picks the settings for a caller.
"""

from foldline.policy.loading import load_policy
from foldline.policy.policy import Policy, RequestFacts, Resolved
from foldline.policy.settings import Budgets, Quota, Settings
from foldline.policy.source import PolicySource

__all__ = ["Budgets", "Policy", "PolicySource", "Quota", "RequestFacts", "Resolved", "Settings", "load_policy"]
