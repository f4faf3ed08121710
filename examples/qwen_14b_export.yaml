# Merges the adapter of qwen_14b_lora.yaml into its model. On node 0: shardline export examples/qwen_14b_export.yaml
model_name_or_path: Qwen/Qwen-14B-Chat
adapter_name_or_path: out/qwen-14b-lora
export_dir: out/qwen-14b-merged
