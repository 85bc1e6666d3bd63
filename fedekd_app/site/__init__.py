"""One site: its two arms, durable state, consent, ledger, export and prediction."""
