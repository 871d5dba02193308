# The demo's problems as a task for lm-eval. docs/guides/evaluation.md has the command.
# Run it from the repository's root.
task: acdir_demo
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/demo_problems.jsonl
test_split: test
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: "{{answer.split('#### ')[1]}}"
generation_kwargs:
  until: ["Question:", "</s>", "<|im_end|>", "Q:", "\n\n\n"]
  do_sample: false
filter_list:
  - name: number
    filter:
      - function: regex
        regex_pattern: 'answer is (\d+)'
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
