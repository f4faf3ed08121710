# Two nodes of 8 A100-40G. The vision tower is not loaded for text, and the export still has it.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 shardline train examples/qwen3_5_27b_full.yaml dataset=chats.jsonl
model_name_or_path: Qwen/Qwen3.5-27B
stage: sft
finetuning_type: full
bf16: true

template: qwen3_5
cutoff_len: 4096

global_batch_size: 128

num_train_epochs: 2
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.05

output_dir: out/qwen3_5-27b-full
logging_steps: 1
save_steps: 200
save_total_limit: 1  # of 0.32 TB, over both nodes
