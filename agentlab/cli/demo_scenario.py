"""The demo's calls, and a record of what really happened to them."""

from __future__ import annotations

import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any, Literal

import trio

from agentlab import (
    Call,
    FallbackRequest,
    Invocation,
    LateSettlement,
    Report,
    Statistics,
    Tool,
    open_supervisor,
    tool,
)
from agentlab.connectors import Connector
from agentlab.testing.fault_server import FaultServer, Reply

ACCOUNTS = ("acme", "globex")


@dataclass(frozen=True)
class DemoRecord:
    reports: list[Report]
    late_by_account: dict[str, list[LateSettlement]]
    statistics: Statistics
    invoice_when_settled: str | None
    invoice_at_end: str | None


@tool
async def look_up_order(order_id: str) -> dict[str, Any]:
    await trio.sleep(0.1)
    return {"order": order_id, "state": "shipped"}


@tool
async def charge_card(cents: int) -> dict[str, Any]:
    await trio.sleep(0.15)
    return {"success": cents <= 10_000, "reason": "over the card's limit"}


@tool
async def check_stock(invocation: Invocation) -> dict[str, Any]:
    await trio.sleep(0.2)
    invocation.report_failure("the warehouse is offline")
    return {"last_known": 12}


@tool
async def send_newsletter() -> None:
    await trio.sleep_forever()


@tool
async def forecast(city: str, unit: Literal["c", "f"]) -> dict[str, Any]:
    await trio.sleep(0.1)
    return {"city": city, "unit": unit}


@tool
async def export_orders(invocation: Invocation) -> int:
    size = 0
    async with invocation.connector("shop").stream("GET", "/export") as response:
        async for chunk in response:
            size += len(chunk)
    return size


def fill_in_city(request: FallbackRequest) -> dict[str, Any]:
    return {"city": "Oslo"}


async def run_demo() -> DemoRecord:
    with tempfile.TemporaryDirectory() as folder:
        async with FaultServer() as server, Connector("shop", server.url) as shop:
            server.script("/export", Reply(body=[b"id,total\n", b"7,120\n"], drip=inf))
            return await _make_calls(shop, Path(folder, "invoice.txt"))


async def _make_calls(shop: Connector, invoice: Path) -> DemoRecord:
    @tool(timeout=0.25)
    def write_invoice(number: int) -> dict[str, Any]:
        time.sleep(0.9)  # A thread cannot be interrupted.
        invoice.write_text(f"invoice {number}")
        return {"written": invoice.name}

    def read_invoice() -> str | None:
        return invoice.read_text() if invoice.exists() else None

    tools: list[Tool[..., Any]] = [
        look_up_order,
        charge_card,
        check_stock,
        send_newsletter,
        forecast,
    ]
    async with open_supervisor(
        [*tools, export_orders, write_invoice], fallback=fill_in_city, connectors=[shop]
    ) as supervisor:
        with ExitStack() as stack:
            channels = {a: stack.enter_context(supervisor.diagnostics(account=a)) for a in ACCOUNTS}

            def start(label: str, account: str, name: str, **arguments: Any) -> Call:
                return supervisor.start(name, arguments, account=account, call_id=label)

            calls = [
                start("success", "acme", "look_up_order", order_id="7"),
                start("business decline", "globex", "charge_card", cents=25_000),
                start("reported failure", "acme", "check_stock"),
                cancelled := start("cancelled", "globex", "send_newsletter"),
                start("filled in", "acme", "forecast", unit="c"),
                start("mixed invalid", "globex", "forecast", unit="kelvin"),
                supervisor.start(
                    "export_orders", account="globex", call_id="cut mid-body", timeout=0.6
                ),
                overrun := start("overrun thread", "acme", "write_invoice", number=41),
            ]
            await trio.sleep(0.2)
            cancelled.cancel()
            await overrun.wait()
            invoice_when_settled = read_invoice()
            for call in calls:
                await call.finished()
        return DemoRecord(
            reports=[await call.wait() for call in calls],
            late_by_account={a: [late async for late in channels[a]] for a in ACCOUNTS},
            statistics=supervisor.statistics(),
            invoice_when_settled=invoice_when_settled,
            invoice_at_end=read_invoice(),
        )
