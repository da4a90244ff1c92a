"""The operator's hooks: `verdicts` asks and obeys them, `run` reads their replies, and `delivery` reaches them."""
