"""The typed JSON of the control API is that of the models from which it is dumped."""

import dataclasses

import pytest

from runtime import durable, events, model, sessions
from runtime.control import answers


@pytest.mark.parametrize(
    ("answer", "source"),
    [
        (answers.Result, sessions.Result),
        (answers.Report, sessions.Report),
        (answers.Transcript, sessions.Transcript),
        (answers.Waiting, durable.Waiting),
        (answers.Usage, model.Usage),
        (answers.Failure, model.Failure),
        (answers.Event, events.Event),
    ],
)
def test_an_answer_declares_every_field_of_its_source_and_no_other(answer, source):
    fields = source.__dataclass_fields__ if dataclasses.is_dataclass(source) else source.model_fields
    assert answer.__annotations__.keys() == fields.keys()
