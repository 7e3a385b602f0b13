"""How the model is prompted and sampled.

Left alone, SmolLM2 writes lists until the output cap cuts it off, and ignores both tools and a system prompt that
asks for brevity. It does imitate, so its template holds one example turn: a tool call if there are tools, and a short
answer otherwise. Other weights keep the template that ollama finds for them.
"""

from __future__ import annotations

import os

from runtime.providers.local._settings import LocalSettings

TEMPERATURE = 0.3

_BRIEFLY = "\n\nAnswer in at most three sentences."
_SMOL_TEMPLATE_TOKENS = 128
_SMOL_TEMPLATE = (
    "{{ if or .System .Tools }}<|im_start|>system\n{{ .System }}"
    "{{ if .Tools }} Call a function when one fits. Functions:"
    "{{ range .Tools }}\n{{ json .Function }}{{ end }}\n{{ end }}<|im_end|>\n{{ end }}"
    # The examples are Go strings, since ollama learns the form of a tool call from the template's plain text.
    "{{ if .Tools }}"
    '{{ "<|im_start|>user\\nWhat time is it in Lima?<|im_end|>\\n<|im_start|>assistant\\n" }}'
    '<tool_call>{"name": "get_time", "arguments": {"place": "Lima"}}</tool_call><|im_end|>\n'
    '{{ "<|im_start|>user\\nTool result: 09:00<|im_end|>\\n" }}'
    '{{ "<|im_start|>assistant\\nIt is 09:00 in Lima.<|im_end|>\\n" }}'
    "{{ else }}"
    f"<|im_start|>user\nWrite a detailed plan for learning to swim.{_BRIEFLY}<|im_end|>\n"
    "<|im_start|>assistant\nBegin in shallow water with floating and breathing, then add kicks and arm strokes. "
    "Practise twice a week with a teacher, and lengthen the distance as you gain confidence.<|im_end|>\n"
    "{{ end }}"
    '{{ range $i, $_ := .Messages }}{{ if ne .Role "system" }}<|im_start|>'
    '{{ if eq .Role "tool" }}user\nTool result: {{ else }}{{ .Role }}\n{{ end }}{{ .Content }}'
    '{{ if and (eq .Role "user") (not $.Tools) (eq (len (slice $.Messages $i)) 1) }}' + _BRIEFLY + "{{ end }}"
    "{{ if .ToolCalls }}{{ range .ToolCalls }}"
    '<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}</tool_call>'
    "{{ end }}{{ end }}<|im_end|>\n{{ end }}{{ end }}<|im_start|>assistant\n"
)


def is_demo(settings: LocalSettings) -> bool:
    return "smollm2" in settings.weights.casefold()


def recipe(settings: LocalSettings) -> dict[str, object]:
    """What ollama's /api/create lays over the bare weights."""
    parameters = {
        "num_ctx": settings.context_window,
        "num_predict": settings.max_output_tokens,
        "num_thread": settings.threads or _spare_cores(),
        "repeat_penalty": 1.1,
        "temperature": TEMPERATURE,
    }
    return {"parameters": parameters} | ({"template": _SMOL_TEMPLATE} if is_demo(settings) else {})


def usable_window(settings: LocalSettings, trained_window: int | None) -> int:
    """The tokens that a request and its reply may take. Past them ollama drops messages and says nothing."""
    window = min(settings.context_window, trained_window or settings.context_window)
    return window - (_SMOL_TEMPLATE_TOKENS if is_demo(settings) else 0)


def _spare_cores() -> int:
    """Half of ours. The model's threads spin while they wait for each other, so one that is pre-empted stalls all."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // 2, 8))
