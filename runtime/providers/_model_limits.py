"""What calls have shown of one model's limits: how much it reads, and how much it writes."""

from __future__ import annotations

from runtime.providers._settings import ModelSettings

DEFAULT_CAP = 4096
_HIGHER_CAPS = (32_000, 128_000)  # few, since each reply that is cut is paid for
CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class ModelLimits:
    """The longest input that one model has taken, and the output caps that it allows and needs."""

    def __init__(self) -> None:
        self.longest_input = 0  # of the requests that worked, in estimated tokens
        self.highest_cap: int | None = None  # as the server's refusal gave it
        self._needed_cap = 0

    def cap(self, settings: ModelSettings) -> int:
        """The output cap for a request that must have one."""
        return self.allowed(configured_cap(settings) or max(self._needed_cap, default_cap(settings)))

    def allowed(self, cap: int) -> int:
        return min(cap, self.highest_cap or cap)

    def raise_cap(self, settings: ModelSettings, cut_at: int) -> int | None:
        """Note that a cap of our choosing cut a reply. Returns a higher one, if there is any."""
        if not configured_cap(settings) and cut_at >= self.cap(settings):
            self._needed_cap = next((cap for cap in _HIGHER_CAPS if cap >= 2 * cut_at), _HIGHER_CAPS[-1])
        return cap if (cap := self.cap(settings)) > cut_at else None

    def is_raised(self, settings: ModelSettings, cap: int) -> bool:
        """Whether this cap can only be so high because an earlier reply was cut."""
        return default_cap(settings) < cap <= self._needed_cap


def configured_cap(settings: ModelSettings) -> int | None:
    extra = (settings.extra_body.get(name) for name in CAP_FIELDS)
    return settings.max_output_tokens or next((cap for cap in extra if isinstance(cap, int) and cap > 0), None)


def default_cap(settings: ModelSettings) -> int:
    thinking = settings.extra_body.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else 0
    return DEFAULT_CAP + (max(budget, 0) if isinstance(budget, int) else 0)
