"""The native module. Only this package calls it, and gives its results their types."""

from typing import Any

def __getattr__(name: str) -> Any: ...  # noqa: ANN401
