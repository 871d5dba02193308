"""The real server on a tiny SDAR whose logits follow a script, since no tiny model can use tools.

Only the logits are replaced. The script reads the rendered prompt, so a lost result changes the answer.
"""

import functools
import json
import re
import sys

from tests.api.harness import Server

FAILING_SEED = 1001
TEMPLATE = """
{% for tool in tools or () %}[tool]{{ tool.function | tojson }}
{% endfor %}
{% for turn in messages %}[{{ turn.role }}]
{%- if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}{{ turn.content }}
{%- for call in turn.tool_calls or () %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
""".lstrip()


def scripted_server(folder, *flags, **options):
    from tests.tiny import write_family

    actor = write_family(folder / "actor", "sdar", max_position_embeddings=4096, num_hidden_layers=1)
    (template := folder / "chat.jinja").write_text(TEMPLATE)
    flags = (actor, "--chat_template", template, "--reasoning_parser", "qwen3", "--block_length", 16, *flags)
    return Server(folder, *flags, module=__name__, **options)


def say(text):
    """Return a user's message to which the actor replies with `text`."""
    return f"Say {text.encode().hex()}."


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def reply_to(prompt, has_schema):
    """Call `add` on the question's numbers, and then give its result: as a call to a second tool, JSON or text."""
    if given := re.findall(r"Say (\w*)\.", prompt):
        return bytes.fromhex(given[-1]).decode()
    if not (result := re.search(r"</tool_call><\|im_end\|>\n\[tool\](\d+)<", prompt)):
        first, second = map(int, re.search(r"(\d+) \+ (\d+)", prompt).groups())
        return "<think>I need the tool.</think>" + call("add", a=first, b=second)
    if output_tool := re.search(r'\[tool\]\{"name": "(?!add")(\w+)"', prompt):
        return call(output_tool[1], total=int(result[1]))
    return json.dumps({"total": int(result[1])}) if has_schema else f"It is {result[1]}."


def follow_script(service, config):
    import torch

    runner, tokenizer = service.engine_thread.core.runner, config.tokenizer
    unmask, read, wanted = runner._unmask, runner._read, []

    @functools.lru_cache(maxsize=64)
    def script(job):
        prompt = tokenizer.decode(job.prompt.ids, skip_special=False)
        return tokenizer.encode(reply_to(prompt, job.settings.structured_outputs is not None))

    def note_tokens(states, builder, rows, *rest):
        wanted.clear()
        for owner, position in zip(rows.owner, rows.position, strict=True):
            job = rows.sequences[owner].job
            if job.settings.seed == FAILING_SEED:
                raise torch.OutOfMemoryError("out of memory")
            wanted.append(script(job)[position] if 0 <= position < len(script(job)) else config.special.eos)
        return unmask(states, builder, rows, *rest)

    def read_with_tokens(*arguments):
        output = read(*arguments)
        output[0][:, 0] = torch.tensor(wanted)  # Each row's first feature carries its token to the head.
        return output

    def compute_logits(features):
        return 30.0 * torch.nn.functional.one_hot(features[:, 0].long(), config.card.vocab_size)

    runner._unmask, runner._read, runner.models.actor.compute_logits = note_tokens, read_with_tokens, compute_logits
    return service


if __name__ == "__main__":
    from acdir_server.commands import main, serve

    load_service = serve.load_service
    serve.load_service = lambda config: follow_script(load_service(config), config)
    sys.exit(main())
