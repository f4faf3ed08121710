# Four nodes of 8 A100-80G, on conversations of up to 32,768 tokens.
#   NNODES=4 NODE_RANK=0 MASTER_ADDR=node0 shardline train examples/qwen2_5_72b_32k.yaml dataset=chats.jsonl
model_name_or_path: Qwen/Qwen2.5-72B-Instruct
stage: sft
finetuning_type: full
bf16: true

template: qwen
cutoff_len: 32768

global_batch_size: 32

num_train_epochs: 1
learning_rate: 7.0e-6
lr_scheduler_type: cosine
warmup_ratio: 0.05

output_dir: out/qwen2.5-72b-32k
logging_steps: 1
save_steps: 200
save_total_limit: 2  # of 0.87 TB each, over all nodes
