"""Mount ``/distspmm`` and ``/distspmm.json`` on a scheduler that is already running.

Neither does any work until it is asked for, and only the page needs Bokeh.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import re
from collections.abc import Iterable
from typing import Any

from distributed.scheduler import Scheduler
from tornado import web
from tornado.iostream import StreamClosedError

from dask_distspmm.diagnostics.dashboard.records import record_of
from dask_distspmm.diagnostics.reports.plugin import Reports
from dask_distspmm.diagnostics.reports.report import Report
from dask_distspmm.runtime.parts import SchedulerPart

logger = logging.getLogger(__name__)
PAGE = "distspmm"


class Dashboard(SchedulerPart):
    """Adds the two addresses to the scheduler's HTTP server."""

    def start(self) -> None:
        scheduler = self.scheduler
        application, prefix = scheduler.http_application, _prefix(scheduler)
        path = re.escape(f"{prefix}/{PAGE}")
        routes: list[Any] = [(rf"{path}\.json", _Json, {"scheduler": scheduler})]
        if not _mount_page(scheduler, prefix):
            routes.append((path, _NoPage))
        application.add_handlers(".*", routes)


def _prefix(scheduler: Scheduler) -> str:
    """The scheduler's ``http_prefix``, which it keeps only in its routes."""
    for rule in scheduler.http_application.wildcard_router.rules:
        pattern = getattr(getattr(rule.matcher, "regex", None), "pattern", "")
        if found := re.fullmatch(r"(.*)/(health|statics/\(\.\*\))\$", pattern):
            return found[1]
    return ""


def _mount_page(scheduler: Scheduler, prefix: str) -> bool:
    """Mount the page if Dask's own Bokeh pages are there, and say whether it worked.

    An error is only logged, since products must run without the page too.
    """
    if not any(
        hasattr(a, "app_paths") for a in scheduler.http_application.applications
    ):
        return False
    try:
        from dask_distspmm.diagnostics.dashboard.page import mount

        mount(scheduler, prefix, PAGE)
    except Exception:
        logger.exception("The dashboard's page of sparse products is not available")
        return False
    return True


class _Json(web.RequestHandler):
    def initialize(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    async def get(self) -> None:
        last = self.get_query_argument("last", None)
        if last is not None and not re.fullmatch("[0-9]{1,9}", last):
            raise web.HTTPError(400, reason="last must be a number of products")
        history = Reports.of(self.scheduler).history
        reports = list(history.reports(None if last is None else int(last)))
        chains = {id(report.chain): report.chain for report in reports if report.chain}
        self.set_header("Content-Type", "application/json")
        self.set_header("X-Content-Type-Options", "nosniff")
        with contextlib.suppress(StreamClosedError):
            await self._write_all('{"products": [', reports)
            await self._write_all('], "chains": [', chains.values())
            self.write("]}")

    async def _write_all(self, opening: str, reports: Iterable[Report]) -> None:
        """Write the reports one by one, and let the scheduler work in between."""
        self.write(opening)
        for n, report in enumerate(reports):
            self.write(", " * bool(n) + json.dumps(record_of(report)))
            await self.flush()
            await asyncio.sleep(0)


class _NoPage(web.RequestHandler):
    def get(self) -> None:
        self.write(
            "<p>This page needs Dask's dashboard: run <code>pip install bokeh</code> "
            "where the scheduler runs, and start it with the dashboard on.</p>"
            f'<p>The figures are in <a href="{PAGE}.json">{PAGE}.json</a>.</p>'
        )
