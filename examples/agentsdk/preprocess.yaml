input: ../calculator/train.jsonl
tokenizer_name_or_path: runs/model
output_prefix: runs/data
handler_name: R1AlpacaStyleInstructionHandler
prompt_type: qwen
map_keys: {prompt: question, query: "", response: answer, system: ""}
dataset_additional_keys: [labels]
