# Two nodes of two 24 GB cards. Each card holds about a quarter of the layers.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 shardline train examples/qwen3_30b_a3b_lora.yaml dataset=chats.jsonl
model_name_or_path: Qwen/Qwen3-30B-A3B-Instruct-2507
stage: sft
finetuning_type: lora
lora_target: all  # attention. `all,experts` fits too, and adapts the routed experts
bf16: true

template: qwen3_nothink
cutoff_len: 2048

global_batch_size: 64

num_train_epochs: 3
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.1

output_dir: out/qwen3-30b-a3b-lora
logging_steps: 10
save_steps: 500
