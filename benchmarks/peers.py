"""Other people's frameworks, installed apart from beamtree."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = ROOT / ".venv-peers"  # one environment each, since their pins clash
ENVIRONMENT = {  # a contender's whole environment: no keys, no proxies, no telemetry
    "PYTHONPATH": str(ROOT),
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "AUTOGEN_DISABLE_RUNTIME_TRACING": "true",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def install(name, *requirements):
    subprocess.run([sys.executable, "-m", "venv", PEERS / name], check=True)
    subprocess.run([PEERS / name / "bin" / "pip", "install", "--quiet", *requirements], check=True)
