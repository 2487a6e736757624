"""Which connector a name means for each account."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, final

from agentlab._checks import check_account
from agentlab.signal import Signal


class Bindable(Protocol):
    """What the supervisor needs of a connector."""

    @property
    def name(self) -> str: ...

    def bind(self, *, account: str, signal: Signal) -> Any: ...


@final
class ConnectorRegistry:
    """`supervisor.connectors`. A change affects only calls that are admitted after it."""

    def __init__(self, connectors: Iterable[Bindable]) -> None:
        # Under None are those for all accounts. A mapping is replaced, never changed, so an
        # admitted call keeps its connectors by keeping a reference.
        self._by_account: dict[str | None, Mapping[str, Bindable]] = {}
        for connector in connectors:
            self.register(connector)

    def register(
        self, connector: Bindable, *, account: str | None = None, replace: bool = False
    ) -> None:
        """Add a connector for all accounts, or one that overrides its name for `account`."""
        name = getattr(connector, "name", None)
        if not isinstance(name, str) or not callable(getattr(connector, "bind", None)):
            raise TypeError(f"expected a Connector, not {type(connector).__name__}")
        if account is not None:
            check_account(account)
        current = self._by_account.get(account, {})
        if name in current and not replace:
            raise ValueError(f"connector {name!r} is already registered: pass replace=True")
        self._by_account[account] = {**current, name: connector}

    def unregister(self, name: str, *, account: str | None = None) -> None:
        """Undo one `register`. Without its override, an account uses the shared connector again."""
        remaining = dict(self._by_account.get(account, {}))
        if remaining.pop(name, None) is None:
            whose = "all accounts" if account is None else f"account {account!r}"
            raise KeyError(f"no connector named {name!r} is registered for {whose}")
        self._by_account[account] = remaining
        if not remaining:
            del self._by_account[account]

    def _resolve(self, account: str) -> Mapping[str, Bindable]:
        shared, own = self._by_account.get(None, {}), self._by_account.get(account)
        return shared if own is None else {**shared, **own}
