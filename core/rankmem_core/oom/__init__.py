"""Why a rank ran out, and what to do about it."""
