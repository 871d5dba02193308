"""Fields of OpenAI's API, vLLM, SGLang, transformers and the official samplers that ACDiR cannot honour.

Each would change the answer, so a request gets a 400 unless the field has a neutral value.
"""

from collections.abc import Mapping
from typing import Any

from acdir_server.errors import RequestError

# Each field's neutral values, and the remedy for any other.
Unsupported = Mapping[str, tuple[tuple[Any, ...], str]]

# By error message: each field with its neutral values.
_BY_REASON: dict[str, dict[str, tuple[Any, ...]]] = {
    "Use tools and tool_choice": {"functions": ([],), "function_call": ("none", "auto")},
    "The server runs no tools and reads no documents. Leave it out": {"web_search_options": (), "documents": ([],)},
    "Give a JSON schema, a regex or a choice in structured_outputs, or a schema in response_format": {
        **dict.fromkeys(("guided_grammar", "grammar", "ebnf", "structural_tag", "guided_whitespace_pattern"), ("",)),
        **dict.fromkeys(("json_schema", "schema", "regex", "choice"), ()),
        "guided_json_object": (False,),
    },
    "This model reads and writes text only. Leave it out": {
        "modalities": (["text"], []),
        **dict.fromkeys(("audio", "prompt_embeds", "input_embeds", "image_data"), ()),
        "return_hidden_states": (False,),
    },
    "The penalties are repetition_penalty, frequency_penalty and presence_penalty. Use those": {
        **dict.fromkeys(("no_repeat_ngram_size", "penalty_alpha", "dry_multiplier"), (0,)),
        **dict.fromkeys(("repeat_penalty", "length_penalty"), (1,)),
    },
    "There is no beam search; best_of picks among whole answers. Leave it out": {
        "use_beam_search": (False,),
        "num_beams": (1,),
    },
    "Sampling has temperature, top_p, top_k and min_p. Use those": {
        **dict.fromkeys(("typical_p", "tfs_z"), (1,)),
        **dict.fromkeys(("top_a", "mirostat", "epsilon_cutoff", "eta_cutoff"), (0,)),
        **dict.fromkeys(("xtc_probability", "dynatemp_range"), (0,)),
        "top_n_sigma": (-1, 0),
        **dict.fromkeys(("logits_processors", "custom_logit_processor"), ([], "")),
    },
    "Use bad_words, or logit_bias to ban tokens": dict.fromkeys(("bad_words_ids", "suppress_tokens"), ([],)),
    "The order of unmasking is not sampled. Leave it out": {"alg_temp": (0,)},
    "Use confidence_eos_eot_inf, which commits end tokens last": {"eos_penalty": (0,)},
    "Use unmask_policy threshold": {"factor": ()},
    "Use cfg_scale, which is 0 without guidance": {"guidance_scale": (1,)},
    "Use max_tokens, which counts the reply alone": {"max_length": (), "n_predict": (-1,), "max_output_tokens": ()},
    "Use stop or stop_token_ids": dict.fromkeys(
        ("stop_sequences", "stop_strings", "stop_regex", "until", "eos_token_id", "stopping_criteria_idx"), ([],)
    ),
    "A reply never holds its stop string or special tokens. Leave it out": {
        "skip_special_tokens": (True,),
        **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim"), (False,)),
    },
    "A prompt is never cut. Shorten it yourself; /tokenize counts its tokens": {"truncate_prompt_tokens": ()},
    "Give the chat template's own variables, such as enable_thinking, in chat_template_kwargs": {
        **dict.fromkeys(("reasoning_effort", "reasoning", "thinking", "enable_thinking"), ()),
        "verbosity": ("medium",),
    },
    "Start the server with --lora_modules, and name the adapter in model": dict.fromkeys(
        ("lora_path", "lora_request", "lora"), ([],)
    ),
    "Ask /v1/completions for logprobs": {"n_probs": (0,)},
    "Prompts get no likelihoods here. Use /v1/loglikelihood": {"prompt_logprobs": ()},
    "Put its fields at the top level of the body": dict.fromkeys(
        ("extra_body", "sampling_params", "generation_kwargs", "gen_kwargs", "generation_config", "vllm_xargs"), ({},)
    ),
    "Give entropy_bound at the top level of the body": {"sampler_config": ({},)},
    "Give masks in an item of /v1/loglikelihood, or holes in canvas": {"masks": ()},
    "Send a message with the role system": {"system": ("",)},
    # These groups are refused only on a route that lacks them.
    "Only /v1/completions has it. Leave it out": {"prompt": (), "suffix": ("",), "canvas": (), "echo": (False,)},
    "Only /v1/chat/completions has it. Leave it out": {"messages": ([],)},
    "Only /v1/chat/completions and /v1/responses have it. Leave it out": {"tools": ([],)},
    "Only /v1/chat/completions and /v1/completions have it. Leave it out": {"return_tokens_as_token_ids": (False,)},
}
UNSUPPORTED = {name: (neutral, reason) for reason, fields in _BY_REASON.items() for name, neutral in fields.items()}


def check_neutral(name: str, value: Any, unsupported: Unsupported = UNSUPPORTED) -> None:
    neutral, reason = unsupported[name]
    if value is not None and value not in neutral:
        raise RequestError(f"{name} is not supported. {reason}.", name, "unsupported_parameter")
