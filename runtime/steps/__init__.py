"""What a run did, step by step, read back from the journal.

    for step in await run.steps():
        print(step.id, step.kind, step.name, step.usage)

Steps are not stored. They are a fold of the run's entries, as its events are, and a model call's request is put
together again when it is asked for.
"""

from runtime.steps._export import Exported, export_run
from runtime.steps._reader import StepReader, Stored, read_steps
from runtime.steps._step import Step, Steps

__all__ = ["Exported", "Step", "StepReader", "Steps", "Stored", "export_run", "read_steps"]
