"""Closing a reply's thinking at model.thinking_budget, so that it has room left to answer."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace

from art_unsloth.rollout.api.protocol import Generation, Responder, Token
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Request, Sample, derive_seed

_ROOM_TO_ANSWER = 64  # tokens


async def sample_reply(
    sample: Callable[[Request], Awaitable[Sample]],
    request: Request,
    chat: ChatFormat,
    budget: int | None,
) -> Sample:
    """A turn of an episode. Thinking that reaches the budget is closed, and the answer follows."""
    if not (first_tokens := _tokens_to_think(budget, request.max_tokens)):
        return await sample(request)
    first = await sample(replace(request, max_tokens=first_tokens))
    if first.finish_reason == "stop":
        return first
    forced = chat.closing_ids(request.token_ids, first.token_ids)
    ids, rest = (first.token_ids + forced)[: request.max_tokens], Sample([], [], "length")
    if room := request.max_tokens - len(ids):
        seed = derive_seed(request.seed, "answer")
        rest = await sample(
            replace(request, token_ids=request.token_ids + ids, max_tokens=room, seed=seed)
        )
    places = range(len(first.token_ids), len(ids))
    logprobs = first.logprobs + [0.0] * len(places) + rest.logprobs
    return Sample(ids + rest.token_ids, logprobs, rest.finish_reason, places)


async def stream_reply(
    responder: Responder, generation: Generation
) -> AsyncGenerator[list[Token], None]:
    """For the API. A reply that has to follow a grammar gets no thinking at all."""
    chat, prompt, most = responder.chat, generation.token_ids, generation.max_tokens
    drawn, forced = list[int](), chat.answer_opening_ids(prompt) if generation.grammar else []
    is_free = not (generation.grammar or generation.prefill)
    if is_free and (first_tokens := _tokens_to_think(responder.thinking_budget, most)):
        async with aclosing(responder.generate(replace(generation, max_tokens=first_tokens))) as it:
            async for batch in it:
                drawn += [token.id for token in batch]
                yield batch
        if len(drawn) < first_tokens or drawn[-1] in chat.stop_ids:
            return
        forced = chat.closing_ids(prompt, drawn)
        generation = replace(generation, seed=derive_seed(generation.seed, "answer"))
    if forced := forced[: most - len(drawn)]:
        yield [Token(token, is_forced=True) for token in forced]
    if room := most - len(drawn + forced):
        rest = replace(generation, token_ids=prompt + drawn + forced, max_tokens=room)
        async with aclosing(responder.generate(rest)) as batches:
            async for batch in batches:
                yield batch


def _tokens_to_think(budget: int | None, max_tokens: int) -> int:
    """0 means no limit. A turn with little room left keeps some for its answer."""
    return min(budget or 0, max_tokens - min(_ROOM_TO_ANSWER, (max_tokens + 1) // 2))
