"""The two applications: one behind the owner's socket, and one behind the guard, on TCP."""

from __future__ import annotations

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from runtime._serving import as_failure
from runtime.control._http import _wire
from runtime.control._http._api import Api
from runtime.control._http._guard import AccessGuard
from runtime.control._http._openai import OpenAI, openai_failure
from runtime.control._socket import MAX_MESSAGE
from runtime.control.dashboard import dashboard_routes
from runtime.control.operations import Operations
from runtime.errors import BeamtreeError, UsageError


def socket_app(operations: Operations) -> web.Application:
    app = web.Application(middlewares=[_report_failures], client_max_size=MAX_MESSAGE)
    app.add_routes([web.post("/api/pipe", Api(operations).pipe), *_probes(operations), *_routes(operations)])
    return app


def tcp_app(operations: Operations, guard: AccessGuard, max_body: int) -> web.Application:
    app = web.Application(middlewares=[_report_failures], client_max_size=max_body)
    public = app.add_routes([*_probes(operations), *dashboard_routes()])  # these give nothing away
    app.middlewares.append(_guarded(guard, public))
    app.add_routes(_routes(operations))
    app.on_response_prepare.append(_add_security_headers)
    return app


def _probes(operations: Operations) -> list[web.AbstractRouteDef]:
    api = Api(operations)
    return [web.get("/healthz", api.alive), web.get("/readyz", api.ready)]


def _routes(operations: Operations) -> list[web.AbstractRouteDef]:
    api, openai = Api(operations), OpenAI(operations)
    return [
        web.get("/api/follow", api.follow, allow_head=False),
        web.post("/api/follow", api.follow),
        web.get("/api/trace", api.trace, allow_head=False),
        web.post("/api/trace", api.trace),
        web.get("/api/{name}", api.perform, allow_head=False),
        web.post("/api/{name}", api.perform),
        web.get("/metrics", api.metrics),
        web.get("/v1/models", openai.models),
        web.get("/v1/models/{name:.+}", openai.model),
        web.post("/v1/chat/completions", openai.complete),
    ]


def _guarded(guard: AccessGuard, public: list[web.AbstractRoute]) -> Middleware:
    resources = {route.resource for route in public}

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        guard.check_site(request.headers.get("Host", "localhost"), request.headers.get("Origin"))
        if request.match_info.route.resource not in resources:
            guard.check_token(request.headers.get("Authorization", ""))
        return await handler(request)

    return check


@web.middleware
async def _report_failures(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        response = _refuse(request, UsageError("wrong_method", f"this route takes {allowed}"))
        response.headers["Allow"] = allowed
        return response
    except web.HTTPNotFound:
        return _refuse(request, UsageError("unknown_route", "there is no such route; try /api/dump or /v1/models"))
    except web.HTTPException:
        raise
    except Exception as error:
        if isinstance(error, ConnectionError):
            error = BeamtreeError("stopped", "the connection was lost")
        failure = as_failure(error, _wire.OPERATION_FAILED)
        if request.writer.output_size and request.transport:
            request.transport.abort()  # too late for a status, and a clean end would pass for a whole answer
        return _refuse(request, failure)


def _refuse(request: web.Request, error: BeamtreeError) -> web.Response:
    status = _wire.failure_status(error)
    body = openai_failure(error, status) if request.path.startswith("/v1/") else {"error": _wire.failure_json(error)}
    return _wire.json_response(body, status)


async def _add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = "beamtree"
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers.setdefault("Cache-Control", "no-store")
    response.headers.setdefault("Content-Security-Policy", "default-src 'none'; frame-ancestors 'none'")
