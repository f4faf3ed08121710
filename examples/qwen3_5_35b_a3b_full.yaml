# Two nodes of 8 cards with 80 GB, joined at 10 Gbit/s. Only activations cross that link.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 shardline train examples/qwen3_5_35b_a3b_full.yaml dataset=chats.jsonl
model_name_or_path: Qwen/Qwen3.5-35B-A3B
stage: sft
finetuning_type: full
moe_aux_loss_coef: 0.001
bf16: true

template: qwen3_5
cutoff_len: 4096

global_batch_size: 256

num_train_epochs: 2
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.05

output_dir: out/qwen3_5-35b-a3b-full
logging_steps: 1
save_steps: 200
save_total_limit: 1  # of 0.42 TB, over both nodes
