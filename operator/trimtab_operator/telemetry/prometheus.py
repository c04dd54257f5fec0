"""How to reach Prometheus, and a blocking client that lasts for one pass."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import requests
from prometheus_api_client import PrometheusConnect
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from trimtab_operator.api.base import Model

CONNECT_SECONDS = 5.0
ANSWER_SECONDS = 30.0
UNREACHABLE = "PrometheusUnreachable"
REFUSED = "PrometheusRefused"

LabelName = Annotated[str, Field(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$")]


class PrometheusSettings(Model):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    url: str = Field(default="", pattern=r"^(https?://\S+)?$", repr=False)
    """Empty turns telemetry off."""
    interval_seconds: float = Field(default=15, gt=0)
    exporters: dict[LabelName, str] = Field(default_factory=dict)
    """A series counts only if each of these labels matches its regular expression."""
    node_exporters: dict[LabelName, str] = Field(default_factory=dict)
    """The same for node_exporter's series."""
    signals: dict[str, Any] = Field(default_factory=dict)
    ca_file: str | None = None
    token_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    insecure_skip_verify: bool = False


class PrometheusError(Exception):
    """Tenants read its text in their jobs' status. So it is made of fixed phrases, and quotes
    neither the URL, which may hold a password, nor the server, nor another exception."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Series(BaseModel):
    labels: dict[str, str] = Field(alias="metric")
    value: tuple[float, float] = (0, 0)  # time and value, in an instant vector
    values: list[tuple[float, float]] = Field(default_factory=list)  # in a range vector


_RESULT = TypeAdapter(list[Series])


class Prometheus:
    def __init__(self, client: PrometheusConnect, exporters: dict[str, str]) -> None:
        self._client = client
        self._exporters = exporters

    def select(self, *metrics: str) -> str:
        """PromQL for the series of these metrics that come from the trusted exporters."""
        matchers = [("__name__", "|".join(metrics)), *self._exporters.items()]
        # A JSON string is also a PromQL string, so no value can end its own quotes.
        quoted = (f"{label}=~{json.dumps(regex, ensure_ascii=False)}" for label, regex in matchers)
        return "{" + ",".join(quoted) + "}"

    def query(self, expression: str, at: float | None = None) -> list[Series]:
        """Evaluate at a Unix time; by default, now by Prometheus' own clock."""
        try:
            params = {} if at is None else {"time": at}
            return _RESULT.validate_python(self._client.custom_query(expression, params))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise PrometheusError(UNREACHABLE, _explain(error)) from None


@contextmanager
def connect(settings: PrometheusSettings) -> Iterator[Prometheus]:
    """Credentials are read afresh each time, so that they can be rotated."""
    with requests.Session() as session:
        session.trust_env = False  # no proxy or .netrc that the settings do not name
        session.verify = False if settings.insecure_skip_verify else settings.ca_file or True
        if settings.cert_file:
            session.cert = (settings.cert_file, settings.key_file or settings.cert_file)
        if settings.token_file:
            session.headers["Authorization"] = f"Bearer {_read_token(settings.token_file)}"
        session.hooks["response"].append(_check_answer)
        # The next pass is the retry.
        client = PrometheusConnect(
            settings.url.rstrip("/"),
            session=session,
            retry=0,
            timeout=(CONNECT_SECONDS, ANSWER_SECONDS),
        )
        yield Prometheus(client, settings.exporters)


def _read_token(path: str) -> str:
    try:
        token = Path(path).read_text(encoding="ascii").strip()
    except (OSError, ValueError):
        token = ""
    if not token or not token.isprintable():
        message = "The token for Prometheus is missing or malformed. Check prometheus.tokenSecret."
        raise PrometheusError(REFUSED, message)
    return token


def _check_answer(response: requests.Response, **_: Any) -> None:
    """See what the client library would drop: the status as a number, and any warnings."""
    if response.is_redirect:
        return
    status = response.status_code
    if status in (401, 403):
        reason, remedy = REFUSED, "Check prometheus.tokenSecret and prometheus.clientCertSecret."
    elif status in (400, 422):
        reason, remedy = REFUSED, "Check prometheus.exporters, and the scheme of prometheus.url."
    elif status != 200:
        reason, remedy = UNREACHABLE, "Check prometheus.url, and that Prometheus is ready."
    elif b'"warnings":' in response.content and response.json().get("warnings"):
        # A gap in one series could make an old error look new.
        reason, remedy = UNREACHABLE, "It warned of partial data. Check its remote stores."
    else:
        return
    raise PrometheusError(reason, f"Prometheus answered with HTTP {status}. {remedy}")


def _explain(error: Exception) -> str:
    match error:
        case requests.exceptions.SSLError():
            return (
                "TLS with Prometheus failed. Check prometheus.caSecret, "
                "prometheus.clientCertSecret, and the scheme and host of prometheus.url."
            )
        case requests.Timeout():
            return "Prometheus did not answer in time. Check its load, and any network policy."
        case requests.ConnectionError():
            return "Cannot connect to Prometheus. Check prometheus.url, and that it is running."
        case OSError() if not isinstance(error, requests.RequestException):
            return (
                "A certificate file for Prometheus cannot be read. "
                "Check prometheus.caSecret and prometheus.clientCertSecret."
            )
        case _:
            return "No Prometheus API answers at prometheus.url. Check its host and path."
