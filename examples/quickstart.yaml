# From the checkout's root: shardline train examples/quickstart.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M
stage: pt
finetuning_type: full

dataset: examples/shardline.txt
packing: false
cutoff_len: 128

tensor_model_parallel_size: 2
pipeline_model_parallel_size: 2
global_batch_size: 12

max_steps: 20
learning_rate: 4.0e-4
lr_scheduler_type: cosine
warmup_steps: 2

output_dir: out/quickstart
overwrite_output_dir: true
logging_steps: 1
