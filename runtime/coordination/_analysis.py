"""From reports to a response in four steps, and the journalling of what each step makes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

from runtime._values import json_of
from runtime.coordination._aggregate import aggregate
from runtime.coordination._markdown import unified_response
from runtime.coordination._reports import SpecialistReport
from runtime.coordination._resolution import Consultation, Resolution, consultations, resolve
from runtime.coordination._team import Strategy
from runtime.durable import Context

Product = Literal["reports", "aggregate", "resolutions", "consultations", "response"]
PRODUCTS: tuple[Product, ...] = ("reports", "aggregate", "resolutions", "consultations", "response")


class ReportAnalysis:
    """`ranks` has the level and the priority of each specialist's role."""

    def __init__(
        self, reports: Iterable[SpecialistReport], ranks: Mapping[str, tuple[int, int]], strategy: Strategy
    ) -> None:
        self.reports = sorted(reports, key=lambda report: report.specialist_name)
        self.aggregate = aggregate(self.reports, ranks)
        self._strategy = strategy

    @cached_property
    def resolutions(self) -> list[Resolution]:
        return resolve(self.reports, self.aggregate, self._strategy)

    @cached_property
    def consultations(self) -> list[Consultation]:
        return consultations(self.reports, self.aggregate)

    @cached_property
    def response(self) -> str:
        return unified_response(self.reports, self.aggregate, self.resolutions, self.consultations)

    async def record(self, context: Context[Any], prefix: str, *products: Product) -> None:
        """Each becomes the note "prefix/product" of the run."""
        for product in products:
            await context.record(f"{prefix}/{product}", getattr(self, product))

    def json(self, product: Product) -> str:
        return json_of(getattr(self, product))
