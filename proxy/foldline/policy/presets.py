"""The built-in policies: each is a `[defaults]` table."""

PRESETS: dict[str, dict[str, object]] = {
    "default": {},
    "economy": {
        "producer": "baseline",
        "compact_after": 16_000,
        "budgets": {
            "user_messages": 8_000,
            "answers": 3_000,
            "in_hand": 4_100,
            "recent_steps": 4_000,
            "baseline": 800,
            "index": 1_200,
        },
    },
    "codex": {
        "background": False,
        "recall": False,
        "budgets": {"answers": 0, "plan": 0, "in_hand": 0, "recent_steps": 0, "baseline": 0, "index": 0},
    },
    "shadow": {"shadow": True, "archive": False},
}
