# Two nodes of 8 cards with 80 GB. The frozen weights take 470 GB.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 shardline train examples/qwen3_235b_a22b_lora.yaml dataset=chats.jsonl
model_name_or_path: Qwen/Qwen3-235B-A22B-Instruct-2507
stage: sft
finetuning_type: lora
lora_target: all,experts
bf16: true

template: qwen3_nothink
cutoff_len: 4096

global_batch_size: 128

num_train_epochs: 2
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05

output_dir: out/qwen3-235b-a22b-lora
logging_steps: 1
save_steps: 200
save_total_limit: 2
