"""Token-in, token-out generation."""

from functools import cache
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from enginefleet.api.base import Json, Model
from enginefleet.api.revision import Stamp

GENERATE_PATH = "/enginefleet/v1/generate"
SCORE_PATH = "/enginefleet/v1/score"
ENCODE_PATH = "/enginefleet/v1/encode"
OPENAI_PATHS = ("/v1/completions", "/v1/chat/completions")
NATIVE_PATHS = (
    "/generate",
    "/inference/v1/generate",
    "/tokenize",
    "/detokenize",
    "/v1/chat/completions/render",
)
MAX_TOP_LOGPROBS = 128
MAX_REPLY_VALUES = 1 << 23
"""Of n times the sum of the prompt's tokens, the new ones and their top logprobs."""

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(min_length=1)]
Text = Annotated[str, Field(min_length=1)]
Word = Annotated[Text, Field(max_length=1024)] | Annotated[TokenIds, Field(max_length=1024)]
FinishReason = Literal["stop", "length"]


class _Request(Model):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Chat(_Request):
    """A conversation, which the model's chat template turns into tokens."""

    messages: Annotated[list[Json], Field(min_length=1)]
    tools: list[Json] | None = None
    ending: Literal["prompt", "continue", "closed"] = "prompt"
    """Open the assistant's turn, leave the last message open, or end with it."""
    template_options: Json = Field(default_factory=dict)


class GenerateRequest(_Request):
    prompt: Text | TokenIds | Chat
    n: int = Field(1, ge=1, le=1024)
    max_tokens: int | None = Field(256, ge=1)
    """None asks for as many as the model has room for."""
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int | None = Field(None, ge=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    allowed_token_ids: TokenIds | None = None
    json_schema: Json | None = None
    regex: Text | None = None
    seed: int | None = Field(None, ge=0, lt=2**62)
    """Of the first sample. Sample i has this plus i."""
    stop: list[Word] = Field(default_factory=list, max_length=256)
    """Words, or runs of tokens. What ends a sample is part of its tokens, and not of its text."""
    stop_token_ids: list[TokenId] = Field(default_factory=list)
    bad_words: list[Word] = Field(default_factory=list, max_length=256)
    ignore_eos: bool = False
    beams: int | None = Field(None, ge=2, le=1024)
    """Search this many beams, and give the best `n`."""
    adapter: str | None = None
    add_bos: bool | None = None
    """Whether the prompt begins with one BOS or with none. By default ids stay, and text gets at most one."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """A longer prompt does not reach the engine. Its reply has the prompt, and no samples."""
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    logits: Literal["prompt", "reply"] | None = None
    routed_experts: bool = False
    images: list[Text] = Field(default_factory=list, max_length=64)
    """As `data:` URLs."""
    encoder_prompt: Text | TokenIds | None = None

    def chosen(self, *names: str) -> list[str]:
        """Those of these fields that do not have their default."""
        defaults = _default_request()
        return [name for name in names if getattr(self, name) != getattr(defaults, name)]


@cache
def _default_request() -> GenerateRequest:
    return GenerateRequest(prompt=[0])


class ScoreRequest(_Request):
    tokens: Annotated[list[TokenId], Field(min_length=2)]
    temperature: float = Field(1.0, gt=0)
    adapter: str | None = None


class ScoreReply(Stamp):
    """All of it comes from one revision."""

    logprobs: list[float]
    """Entry j scores token j + 1."""


class EncodeRequest(_Request):
    prompts: list[Text | Chat] = Field(min_length=1, max_length=1024)
    special_tokens: bool = True
    """Whether text gets those that the tokenizer adds. A chat has only its template's."""


class EncodeReply(Model):
    tokens: list[list[int]]
    bos: int | None = None
    eos: list[int]
    """All ids that end a turn."""
    context_length: int


class Array(Model):
    dtype: Literal["int32", "float32"]
    shape: list[int]
    data: str
    """Little-endian, in base64."""


class Span(Stamp):
    """A run of consecutive tokens that one revision made."""

    length: int


class Sample(Model):
    tokens: list[int]
    logprobs: list[float]
    spans: list[Span]
    text: str
    finish_reason: FinishReason
    resumed_at: list[int] = Field(default_factory=list)
    """The numbers of tokens after which another engine took over, and computed its KV cache anew."""
    top_logprobs: list[dict[int, float]] | None = None
    logits: Array | None = None
    routed_experts: Array | None = None
    """All tokens but the last, by layers, by chosen experts."""


class GenerateReply(Model):
    prompt: list[int]
    samples: list[Sample]
