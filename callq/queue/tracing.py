"""A task's span in the caller's OpenTelemetry trace. Used only once the caller imports that."""

from typing import Any

MODULE = "opentelemetry.trace"


def start(name: str) -> tuple[Any, dict[str, str] | None]:
    """The span, and the headers that make it current in a worker. Two Nones if nothing traces."""
    from opentelemetry import propagate, trace

    provider = trace.get_tracer_provider()
    is_unset = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    if is_unset and not trace.get_current_span().get_span_context().is_valid:
        return None, None  # some library has imported the API, but nothing traces
    span, headers = provider.get_tracer("callq").start_span(name), dict[str, str]()
    propagate.inject(headers, trace.set_span_in_context(span))
    return span, headers


def end(span: Any, status: str, error: BaseException | None, **details: float | None) -> None:
    from opentelemetry.trace import StatusCode

    known = {"status": status, **details}.items()
    span.set_attributes({f"callq.{name}": value for name, value in known if value is not None})
    if error is not None:
        span.record_exception(error)
    if status not in ("success", "cancel"):
        span.set_status(StatusCode.ERROR, status)
    span.end()
