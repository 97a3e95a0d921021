"""Where engines depart from OpenAI's API. Another engine is another row of `DIALECTS`.

An engine fills in each sampling field that a request leaves out, from the model's
generation_config.json or from defaults of its own. So a request states them all.
"""

import dataclasses
from collections.abc import Callable

from specjax.io.documents import Json
from specjax.io.errors import UserError
from specjax.io.http import Server


def _look_up(server: Server, path: str) -> Json:
    """A page that only some engines have, and that a gateway may hide."""
    try:
        return server.document(path, retries=1)
    except UserError:
        return {}


def _sglang_context(server: Server, model: str) -> object:
    """Less than it lists: it reserves the drafts' tokens, and its KV cache may be small."""
    longest_prompt = _look_up(server, "/server_info").get("max_req_input_len")
    return longest_prompt + 1 if isinstance(longest_prompt, int) else None


def _ollama_context(server: Server, model: str) -> object:
    """That of the loaded model. Ollama shortens a longer prompt without a word."""
    loaded = _look_up(server, "/api/ps").get("models") or ()
    return next((row.get("context_length") for row in loaded if row.get("model") == model), None)


@dataclasses.dataclass(frozen=True)
class Dialect:
    title: str
    # Beside OpenAI's penalties: the fields that switch off all but temperature, top-k and top-p.
    neutral: Json = dataclasses.field(default_factory=dict)
    # The value of top_k that keeps every token. None if the server takes no top_k.
    every_token: int | None = None
    # The fields that ask for the sampled ids, and for text with nothing removed or added.
    verbatim: Json = dataclasses.field(default_factory=dict)
    # Whether it takes chat_template_kwargs and continue_final_message.
    takes_template_keywords: bool = False
    takes_salt: bool = False
    # The fields that keep a request from the prefix cache, where there is no salt.
    uncached: Json = dataclasses.field(default_factory=dict)
    # Whether an adapter may have to be named BASE:ADAPTER. Else it is named as it is listed.
    qualifies_adapters: bool = False
    # Whether its text lacks the special tokens that the request does not list.
    hides_special_tokens: bool = False
    thinks_by_default: bool = False
    read_context: Callable[[Server, str], object] = lambda server, model: None


VLLM = Dialect(
    "vLLM",
    neutral={"min_p": 0.0, "repetition_penalty": 1.0},
    every_token=-1,
    verbatim={
        "return_token_ids": True,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    },
    takes_template_keywords=True,
    takes_salt=True,
)
SGLANG = dataclasses.replace(
    VLLM, title="SGLang", qualifies_adapters=True, read_context=_sglang_context
)
LLAMA_CPP = Dialect(
    "llama.cpp",
    neutral={
        "min_p": 0.0,
        "repeat_penalty": 1.0,
        "mirostat": 0,
        "dynatemp_range": 0.0,
        # Its own chain has more, and applies the temperature last. It ignores the settings of any
        # sampler that is not listed.
        "samplers": ["penalties", "temperature", "top_k", "min_p", "top_p"],
    },
    every_token=0,
    takes_template_keywords=True,
    uncached={"cache_prompt": False},
    hides_special_tokens=True,
)
OLLAMA = Dialect("Ollama", thinks_by_default=True, read_context=_ollama_context)
# Any engine may stand behind a gateway, so it is asked as they are, less what it refuses.
GATEWAY = dataclasses.replace(SGLANG, title="The server")
# Each of the engines' additions, and what a dialect says of a server that refuses it.
_ADDITIONS: tuple[tuple[Json, Json], ...] = (
    ({"top_k": GATEWAY.every_token}, {"every_token": None}),
    (GATEWAY.neutral, {"neutral": {}}),
    (GATEWAY.verbatim, {"verbatim": {}}),
    ({"cache_salt": "probe"}, {"takes_salt": False}),
    ({"chat_template_kwargs": {}}, {"takes_template_keywords": False}),
)

# By the `owned_by` of a listed model. Ollama's is the model's namespace, by default "library".
DIALECTS = {"vllm": VLLM, "sglang": SGLANG, "llamacpp": LLAMA_CPP, "library": OLLAMA}


def find_dialect(server: Server, owner: str | None) -> Dialect:
    if owner in DIALECTS:
        return DIALECTS[owner]
    return OLLAMA if "version" in _look_up(server, "/api/version") else GATEWAY


def narrow_gateway(accepts: Callable[[Json], bool]) -> Dialect:
    """`GATEWAY`, less the additions that the server refuses."""
    dialect = GATEWAY
    if accepts({}):  # If not, the first real request will show what is wrong.
        for fields, without in _ADDITIONS:
            if not accepts(fields):
                dialect = dataclasses.replace(dialect, **without)
    return dialect
