"""The API server, as raw JSON.

The client's typed models refuse what the server accepts, such as numeric quantities, and fields
newer than themselves. So only its connection and credentials are used.
"""

import asyncio
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import kubernetes
import urllib3
import yaml

from trimtab_operator.control.edge import EdgeError

log = logging.getLogger(__name__)

Object = dict[str, Any]

_TIMEOUT_SECONDS = (5, 30)  # to connect, to read
_EVENT_CHARS = 1024


class ApiError(EdgeError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status  # 0 if there was no answer


def log_in(kubeconfig: Path | None, context: str | None) -> None:
    """Take the credentials of every later `Api` from a kubeconfig."""
    try:
        kubernetes.config.load_kube_config(str(kubeconfig) if kubeconfig else None, context)
    except (kubernetes.config.ConfigException, OSError, yaml.YAMLError, TypeError) as error:
        raise ApiError(0, f"cannot use the kubeconfig: {error}") from None


class Api:
    """Each instance has its own connections, so that one kind of request cannot starve another."""

    def __init__(self, connections: int) -> None:
        configuration = kubernetes.client.Configuration.get_default_copy()
        configuration.connection_pool_maxsize = connections
        configuration.retries = 0  # every caller is a loop
        self._client = kubernetes.client.ApiClient(configuration)
        self._threads = ThreadPoolExecutor(connections)

    async def request(self, method: str, path: str, body: Object | None = None) -> Object:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._request, method, path, body)

    async def event(self, about: Object, reason: str, message: str, warning: bool = False) -> None:
        """Post an Event. They are a courtesy, so a failure is only logged."""
        metadata, now = about["metadata"], datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "metadata": {"generateName": f"{metadata['name'][:200].rstrip('-.')}-"},
            "involvedObject": {key: about[key] for key in ("apiVersion", "kind")}
            | {key: metadata[key] for key in ("name", "namespace", "uid") if key in metadata},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:_EVENT_CHARS],
            "source": {"component": "trimtab"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        namespace = metadata.get("namespace", "default")
        try:
            await self.request("POST", f"/api/v1/namespaces/{namespace}/events", event)
        except ApiError as error:
            log.warning("could not post the event %s: %s", reason, error)

    def _request(self, method: str, path: str, body: Object | None) -> Object:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json", "Content-Type": kind}
        request = self._client.param_serialize(
            method, path, header_params=headers, body=body, auth_settings=["BearerToken"]
        )
        try:
            response = self._client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
            answer: Object = json.loads(response.read())
        except (urllib3.exceptions.HTTPError, kubernetes.client.ApiException, ValueError) as error:
            raise ApiError(0, f"no answer from the API server: {error}") from None
        if response.status >= 400:
            raise ApiError(response.status, answer.get("message") or f"HTTP {response.status}")
        return answer
