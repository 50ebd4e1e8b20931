"""The user's functions as the engine sees them: traced once, on one real vector."""
