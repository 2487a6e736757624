"""Random calls over many accounts, each held against what its tool and its caller really did."""
