# Four nodes of 8 A100-80G on a slow network. Each node is one stage, so weights and their gradients never leave it.
#   NNODES=4 NODE_RANK=0 MASTER_ADDR=node0 shardline train examples/llama_65b_full.yaml dataset=corpus/
model_name_or_path: huggyllama/llama-65b
stage: pt
finetuning_type: full
bf16: true

cutoff_len: 2048

global_batch_size: 384

num_train_epochs: 1
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.01
adam_beta2: 0.95
weight_decay: 0.1

output_dir: out/llama-65b
logging_steps: 1
save_steps: 500
save_total_limit: 2  # of 0.78 TB each, over all nodes
