"""Gives each job of a chat the format of its reply, and the grammar that this format needs."""

from dataclasses import replace

from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.jobs import Job
from acdir_server.planner.settings_checks import check_fits_grammar
from acdir_server.settings import RequestSettings
from acdir_server.settings.tools import NamedChoice, callable_functions
from acdir_server.text.grammar.compiler import Grammar
from acdir_server.text.prompts import Prompt, native_call_format
from acdir_server.text.reasoning import ThoughtFormat, thought_format
from acdir_server.text.reply_format import ReplyFormat
from acdir_server.text.tool_parsers.generic import GENERIC_FORMAT


def with_reply_formats(config: EngineConfig, jobs: list[Job], compile_grammar: bool) -> list[Job]:
    """Return one request's jobs. Those whose replies may hold thoughts or calls get a format."""
    if not jobs:
        return jobs
    settings = jobs[0].settings
    if settings.tools and any(job.prompt.ending is None for job in jobs):
        raise RequestError(
            "Only a chat has tools. Send messages in place of a raw prompt, or leave tools out.", "tools"
        )
    calling = _calling_format(config, settings)
    thoughts = thought_format(config.options.reasoning_parser, config.tokenizer)
    shared: dict[tuple[ThoughtFormat | None, bool], tuple[ReplyFormat, Grammar | None]] = {}
    formatted = []
    for job in jobs:
        _check_prefill(job.prompt, calling)
        own, is_open = state = _thoughts_after(job.prompt, thoughts)
        if own and own.switch and calling.needs_grammar and not is_open:
            own, is_open = state = (own if config.tokenizer.token_id(own.switch) in job.prompt.ids else None), False
        if own or calling.calls:
            if state not in shared:
                form = replace(calling, thoughts=own, starts_in_thought=is_open)
                shared[state] = form, _grammar(config, form, settings, compile_grammar)
            job = replace(job, reply_format=shared[state][0], grammar=shared[state][1])
        formatted.append(job)
    return formatted


def _calling_format(config: EngineConfig, settings: RequestSettings) -> ReplyFormat:
    choice, functions = settings.tool_choice, callable_functions(settings.tools, settings.tool_choice)
    must_call = choice not in ("none", "auto")
    if must_call and not functions:
        wanted = f"names {choice.function.name}" if isinstance(choice, NamedChoice) else "requires a call"
        raise RequestError(f"tool_choice {wanted}, and tools has no such function. Add it to tools.", "tool_choice")
    native = native_call_format(config.tokenizer, settings) if functions else None
    if (is_parallel := settings.parallel_tool_calls) is None:
        # A model that never learnt to call tools repeats its call where the grammar allows no text, until it is cut.
        is_parallel = bool(native) or not (must_call or settings.structured_outputs)
    return ReplyFormat(
        calls=(native or GENERIC_FORMAT) if functions else None,
        functions=functions,
        must_call=must_call,
        is_parallel=is_parallel and not isinstance(choice, NamedChoice),
        answer=settings.structured_outputs,
    )


def _check_prefill(prompt: Prompt, form: ReplyFormat) -> None:
    """Refuse a prefill that leaves a call open. The reply would begin a second call inside it."""
    calls, text = form.calls, prompt.ending or ""
    if form.must_call and calls and prompt.is_prefilled and text.rfind(calls.opener) > text.rfind(calls.closer):
        raise RequestError(
            "The last message begins a tool call, and a required call is always written whole. Leave that part out, "
            "and name the function in tool_choice.",
            "messages",
        )


def _thoughts_after(prompt: Prompt, thoughts: ThoughtFormat | None) -> tuple[ThoughtFormat | None, bool]:
    """Return the format of the thoughts that can still come, and whether the prompt has opened them."""
    if thoughts is None or prompt.ending is None:
        return None, False
    ending = prompt.ending.rstrip()
    if prompt.is_prefilled:
        is_open = ending.lstrip().startswith(thoughts.opener) and thoughts.closer not in ending
        return thoughts if is_open or thoughts.can_recur else None, is_open
    are_over = ending.endswith(thoughts.closer) and not thoughts.can_recur
    return None if are_over else thoughts, ending.endswith(thoughts.opening.rstrip())


def _grammar(config: EngineConfig, form: ReplyFormat, settings: RequestSettings, compiles: bool) -> Grammar | None:
    if not form.needs_grammar:
        return None
    check_fits_grammar(settings)
    return config.grammars.compile(Grammar(form)) if compiles else Grammar(form)
