"""The grammar that a call's `response_format` and tools ask for, in llguidance's Lark."""

import re

import llguidance
import orjson

from specjax.io.documents import Json
from specjax.serve.errors import refuse_unless
from specjax.serve.markup import CALL, END_CALL, END_THINK, THINK
from specjax.serve.protocol import Body, ChatBody, Function, NamedTool
from specjax.serve.vocabulary import Vocabulary

MAX_SCHEMA_BYTES = 2**16  # Of all that a call enforces.
# Free white space would leave few tokens forced, and small models get lost in it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OBJECT: Json = {"type": "object"}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def _json(schema: Json) -> str:
    own = schema.get("x-guidance", _LAYOUT)
    return "%json " + orjson.dumps(schema | {"x-guidance": own}).decode()


def _quoted(text: str) -> str:
    return orjson.dumps(text).decode()


class _Rules:
    def __init__(self, tokenizer: llguidance.LLTokenizer) -> None:
        self._tokenizer, self.lines = tokenizer, ["TEXT: /(?s:.*)/", "GAP: /\\n{0,2}/"]

    def add(self, body: str, options: str = "") -> str:
        """Gives the new rule's name."""
        self.lines.append(f"rule{len(self.lines)}{options}: {body}")
        return f"rule{len(self.lines) - 1}"

    def special(self, marker: str) -> str | None:
        """No text matches a token that the tokenizer was given, such as <think>."""
        first, *others = self._tokenizer.tokenize_str(marker, parse_special=True)
        return f"<[{first}]>" if not others and self._tokenizer.is_special_token(first) else None

    def marker(self, marker: str) -> str:
        return self.special(marker) or _quoted(marker)

    def text_through(self, marker: str) -> str:
        token = self.special(marker)
        return f"TEXT {token}" if token else self.add(f"TEXT {_quoted(marker)}", "[lazy]")

    def call(self, functions: list[Function], all_strict: bool) -> str:
        """What follows `CALL`."""

        def one(function: Function) -> str:
            schema = (function.parameters if all_strict or function.strict else None) or _OBJECT
            opening = _quoted(f'\n{{"name": {_quoted(function.name)}, "arguments": ')
            return f'{opening} {self.add(_json(schema))} "}}\\n"'

        return self.add(f"({' | '.join(map(one, functions))}) {self.marker(END_CALL)}")


def _answer(body: Body, rules: _Rules) -> str:
    document = ""
    if form := body.response_format:
        document = rules.add(_json(form.json_schema.definition if form.json_schema else _OBJECT))
    if not (isinstance(body, ChatBody) and body.tools and body.tool_choice != "none"):
        return document
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if isinstance(choice, NamedTool):
        functions = [own for own in functions if own.name == choice.function.name]
        refuse_unless(functions, "tool_choice", "tool_choice names a function that tools lacks.")
    call = rules.call(functions, all_strict=choice != "auto")
    first = f"{rules.marker(CALL)} {call}"
    is_single = isinstance(choice, NamedTool) or not body.parallel_tool_calls
    calls = first if is_single else f'{first} ("\\n" {first})*'
    if choice != "auto":
        return calls
    return f"({document} | {calls})" if document else f"({rules.text_through(CALL)} {call})* TEXT"


def matcher_for(body: Body, prompt_end: str, vocabulary: Vocabulary) -> llguidance.LLMatcher | None:
    """The model may think first, unless `prompt_end` closes a thought."""
    if not (param := body.constrained_by):
        return None
    refuse_unless(not body.ignore_eos, "ignore_eos", f"ignore_eos cannot be used with {param}.")
    tokenizer = vocabulary.tokenizer(param)
    rules = _Rules(tokenizer)
    answer, opening = _answer(body, rules), rules.special(THINK)
    if prompt_end.endswith(THINK):
        answer = f"{rules.text_through(END_THINK)} GAP {answer}"
    elif opening and isinstance(body, ChatBody) and not prompt_end.endswith(END_THINK):
        answer = f"({opening} {rules.text_through(END_THINK)} GAP)? {answer}"
    grammar = "\n".join([f"start: {answer}", *rules.lines])
    refuse_unless(
        len(grammar.encode()) <= MAX_SCHEMA_BYTES,
        param,
        f"{param}: the schemas are larger than the limit, {MAX_SCHEMA_BYTES} bytes.",
    )
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # Some faults show only now.
    # The line and column that it names are in our grammar, which the caller never sees.
    problem = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])
    refuse_unless(not problem, param, f"{param} cannot be compiled: {problem:.500}")
    return matcher
