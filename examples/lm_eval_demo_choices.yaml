# Multiple choice by likelihood, for acdir-lm-eval. docs/guides/evaluation.md has the command.
# Run it from the repository's root.
task: acdir_demo_choices
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/demo_choices.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: "{{[A, B, C, D]}}"
doc_to_target: "{{'ABCD'.index(answer)}}"
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
