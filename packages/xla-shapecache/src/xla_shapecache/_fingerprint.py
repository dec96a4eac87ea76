"""Derive a key from named ingredients."""

import hashlib


def fingerprint(**ingredients: str | bytes) -> str:
    """A SHA-256 hex digest that depends on every name and value, and not on their order or on the process."""
    digest = hashlib.sha256()
    for name, value in sorted(ingredients.items()):
        if not isinstance(value, str | bytes):
            raise TypeError(
                f"Ingredient {name!r} is of type {type(value).__name__}. "
                "Turn it into a str or bytes that is the same in every process."
            )
        data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        # The length keeps one ingredient from running into the next.
        digest.update(repr((name, isinstance(value, str), len(data))).encode())
        digest.update(data)
    return digest.hexdigest()
