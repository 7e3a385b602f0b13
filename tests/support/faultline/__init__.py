"""faultline: a fake model service for tests and benchmarks, which fails on request. Standard library only.

    with Faultline(tool_rounds=1, p500=0.1) as service:     # or: python -m tests.support.faultline --help
        settings = service.provider("anthropic")
        ...
        assert text == answer("the prompt")
        assert service.stats()["invalid"] == 0

It speaks Chat Completions, Responses and Messages. It calls the first tool offered until the conversation holds
`tool_rounds` results, then answers with `chunks` chunks that end in a digest of the last user text. A tool call
without its result, a result without its call or a repeated call id earns a 400.

Each fault is drawn from the seed, the last user text, the number of tool results and the attempt number, so every
client meets the same faults whatever the order of arrival. `Config` lists the options.
"""

from ._config import Config
from ._conversation import answer, answer_chunks
from ._process import Faultline

__all__ = ["Config", "Faultline", "answer", "answer_chunks"]
