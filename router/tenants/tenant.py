"""One tenant as a router sees it: its cache, its priority, and what it may still use. No I/O."""

import hmac
from collections.abc import Callable

from protocol.errors import RequestError
from router.tenants.bucket import Bucket
from router.tenants.settings import TenantSettings
from router.tenants.usage import Usage


class Tenant:
    """A request calls `enter`, then `reserve` and `settle` if it has a prompt, then `leave`.

    The token rate is a bucket that holds a minute's worth. A prompt is paid for before it runs and
    a reply as it is written, into debt if need be: no reply is cut short.
    """

    def __init__(
        self, settings: TenantSettings, namespace: bytes, clock: Callable[[], float]
    ) -> None:
        self.name = settings.name
        self.active_requests = 0
        # Its quota for retained prefixes, as a share of each worker's KV cache.
        self.retention_share = 0.0
        # Since the router started. Replies add their tokens as they come.
        self.usage = Usage()
        self._clock = clock
        self._bucket: Bucket | None = None
        self._paid_completion_tokens = 0
        self.update(settings, namespace)

    def update(self, settings: TenantSettings, namespace: bytes) -> None:
        self.admin = settings.admin
        self._settings = settings
        self._namespace = namespace
        bucket, per_minute = self.bucket(), settings.tokens_per_minute
        if bucket and per_minute:
            bucket.resize(per_minute)
        else:
            self._bucket = Bucket(per_minute, self._clock) if per_minute else None

    def bucket(self) -> Bucket | None:
        """If the tenant has a rate limit: its bucket, charged for the replies' tokens so far."""
        written = self.usage.completion_tokens
        if self._bucket:
            self._bucket.spend(written - self._paid_completion_tokens)
        self._paid_completion_tokens = written
        return self._bucket

    def may_use(self, model_name: str) -> bool:
        return self._settings.models is None or model_name in self._settings.models

    def cache_salt(self, callers_salt: str | None) -> str:
        """Scope the caller's `cache_salt` to this tenant, so it cannot reach another's cache."""
        if not (self._namespace or callers_salt):
            return ""
        return hmac.digest(self._namespace, (callers_salt or "").encode(), "sha256")[:16].hex()

    def priority(self, steps_back: int | None) -> int:
        """A request may lower its own priority. It may raise it only if there are no tenants."""
        steps_back = steps_back or 0
        return self._settings.priority - (max(0, steps_back) if self._namespace else steps_back)

    def enter(self) -> None:
        """Raises the 429 before the request has cost anything."""
        most = self._settings.max_concurrent_requests
        if most is not None and self.active_requests >= most:
            raise _limited(f"{self.name} is at its limit of concurrent requests ({most})", 1)
        self._require(1)
        self.active_requests += 1

    def leave(self) -> None:
        self.active_requests -= 1

    def reserve(self, prompt_tokens: int) -> None:
        self._require(prompt_tokens)
        if self._bucket:
            self._bucket.spend(prompt_tokens)

    def settle(self, reserved_tokens: int, used: Usage) -> None:
        """Record a finished request's usage, and refund the tokens of a prompt that never ran."""
        self.usage.prompt_tokens += used.prompt_tokens
        self.usage.cached_tokens += used.cached_tokens
        if bucket := self.bucket():
            bucket.spend(used.prompt_tokens - reserved_tokens)

    def _require(self, tokens: int) -> None:
        if (bucket := self.bucket()) and (wait_s := bucket.wait_s(tokens)):
            message = f"{self.name} is limited to {bucket.tokens_per_minute} tokens per minute"
            raise _limited(message, wait_s)


def _limited(limit: str, wait_s: float) -> RequestError:
    message = f"rate limit reached: tenant {limit}"
    return RequestError(message, status=429, code="rate_limit_exceeded", retry_after_s=wait_s)
