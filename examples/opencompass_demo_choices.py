"""Multiple choice by likelihood, and generation, through ACDiR's own model class. From the repository's root:

    opencompass examples/opencompass_demo_choices.py --debug

The class takes the server's address from $ACDIR_URL or `base_url`, and its key from $ACDIR_API_KEY or `api_key`.
"""

import os

model = {"type": "acdir_server.harnesses.opencompass.ACDiR", "max_out_len": 512, "batch_size": 256}
chat = {"round": [{"role": "HUMAN", "api_role": "HUMAN"}, {"role": "BOT", "api_role": "BOT", "generate": True}]}
models = [
    # Raw text, as for a base model. Only what follows "Answer:" is scored.
    {**model, "abbr": "acdir-text", "answer_after": "Answer:"},
    {**model, "abbr": "acdir-chat", "meta_template": chat, "extra_body": {"temperature": 0}},
]

datasets = [
    {
        "abbr": "demo_choices",
        "type": "opencompass.datasets.CustomDataset",
        "path": os.path.abspath("examples/demo_choices.jsonl"),
        "reader_cfg": {"input_columns": ["question", "A", "B", "C", "D"], "output_column": "answer"},
        "infer_cfg": {
            "prompt_template": {
                "type": "PromptTemplate",
                "template": {letter: f"Question: {{question}}\nAnswer: {{{letter}}}" for letter in "ABCD"},
            },
            "retriever": {"type": "ZeroRetriever"},
            "inferencer": {"type": "PPLInferencer"},
        },
        "eval_cfg": {"evaluator": {"type": "AccEvaluator"}},
    },
    {
        "abbr": "demo_problems",
        "type": "opencompass.datasets.CustomDataset",
        "path": os.path.abspath("examples/demo_problems.jsonl"),
        "reader_cfg": {"input_columns": ["question"], "output_column": "answer"},
        "infer_cfg": {
            "prompt_template": {
                "type": "PromptTemplate",
                "template": {"round": [{"role": "HUMAN", "prompt": "{question}"}]},
            },
            "retriever": {"type": "ZeroRetriever"},
            "inferencer": {"type": "GenInferencer"},
        },
        "eval_cfg": {
            "evaluator": {"type": "opencompass.datasets.Gsm8kEvaluator"},
            "pred_postprocessor": {"type": "gsm8k"},
            "dataset_postprocessor": {"type": "gsm8k_dataset"},
        },
    },
]
model_dataset_combinations = [
    {"models": [each], "datasets": [data]} for each, data in zip(models, datasets, strict=True)
]

work_dir = "outputs/opencompass"
