"""The state that the routes of one server share."""

import time
from typing import cast

from starlette.requests import Request

from acdir_server.api.errors import ErrorLog
from acdir_server.api.metrics import Metrics
from acdir_server.api.options import ServerOptions
from acdir_server.api.recorder import Recorder
from acdir_server.api.request_parser import RequestParser
from acdir_server.engine.service import Service
from acdir_server.planner import Planner
from acdir_server.utils.stats_file import StatsFile

PROBES = ("/health", "/ping")


class Context:
    def __init__(self, planner: Planner, service: Service, options: ServerOptions, stats: StatsFile | None) -> None:
        self.started = int(time.time())
        self.planner = planner
        self.config = planner.config
        self.service = service
        self.options = options
        self.parser = RequestParser(planner, options)
        self.error_log = ErrorLog()
        self.metrics = Metrics(service, stats)
        self.recorder = Recorder(self.metrics, stats, original_lines=self.config.options.preset == "original")
        self.open_paths = set(PROBES)  # All other paths need the API key, if one is set.

    @staticmethod
    def of(request: Request) -> "Context":
        return cast(Context, request.app.state.context)
