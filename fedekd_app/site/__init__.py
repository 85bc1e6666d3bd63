"""One site: its two arms, durable state, consent and ledger."""
