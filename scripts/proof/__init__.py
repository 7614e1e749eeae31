"""The two-arm readiness proof. See docs/readiness-proof.md."""
