"""From reports to a response, and the journalling of what is made on the way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, get_args

from runtime._values import json_of
from runtime.coordination._aggregate import aggregate, ranked_of, severity_rank
from runtime.coordination._consultation import Consultation, consultations, withdrawals
from runtime.coordination._markdown import left_out, unified_response
from runtime.coordination._matching import Matching, by_words
from runtime.coordination._reports import SpecialistReport
from runtime.coordination._resolution import Resolution, Settlement
from runtime.coordination._team import Strategy
from runtime.durable import ProcessContext

Product = Literal["reports", "aggregate", "resolutions", "consultations", "response"]
PRODUCTS: tuple[Product, ...] = get_args(Product)


class ReportAnalysis:
    """All that follows from a set of reports: their aggregate, resolutions and consultations, and the response.

    `ranks` is as for `aggregate`. `earlier` are the reports that these have replaced. Without a `matching`, words are
    matched.
    """

    def __init__(
        self,
        reports: Iterable[SpecialistReport],
        ranks: Mapping[str, tuple[int, int]],
        strategy: Strategy,
        earlier: Sequence[SpecialistReport] = (),
        matching: Matching | None = None,
    ) -> None:
        self.reports = sorted(reports, key=lambda report: report.specialist_name)
        self.recommendations = {report.specialist_name: ranked_of(report) for report in self.reports}
        summary = aggregate(self.reports, ranks)
        matching = matching or Matching([by_words(conflict, self.recommendations) for conflict in summary.conflicts])
        disputes = sorted(matching.disputes, key=lambda dispute: -severity_rank(dispute.conflict.severity))
        self.matching = Matching(disputes, matching.synonyms)
        self.aggregate = summary.model_copy(update={"conflicts": tuple(each.conflict for each in disputes)})
        self._strategy = strategy
        self._earlier = earlier

    @cached_property
    def settlement(self) -> Settlement:
        return Settlement(self.recommendations, self.aggregate, self.matching, self._strategy)

    @property
    def resolutions(self) -> list[Resolution]:
        return self.settlement.resolutions

    @cached_property
    def consultations(self) -> list[Consultation]:
        return consultations(self.reports, self.aggregate)

    @cached_property
    def response(self) -> str:
        withdrawn = withdrawals(self._earlier, self.reports)
        return unified_response(self.reports, self.aggregate, self.settlement, self.consultations, withdrawn)

    @property
    def warnings(self) -> list[str]:
        """The warnings that go with the response."""
        return list(dict.fromkeys([*self.settlement.warnings, *left_out(self.reports, self.settlement)]))

    async def record(self, context: ProcessContext[Any], prefix: str, *products: Product) -> None:
        """Store each product as the note "prefix/product" of the run."""
        for product in products:
            await context.record(f"{prefix}/{product}", getattr(self, product))

    def json(self, product: Product) -> str:
        return json_of(getattr(self, product))
