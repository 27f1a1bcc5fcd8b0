# A local task for lm-evaluation-harness: which word goes on? Run it from the repository's root.
task: python_words
dataset_path: json
dataset_kwargs:
  data_files: {test: examples/lm_eval/python_words.jsonl}
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
