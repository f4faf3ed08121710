# One node of 8 RTX 3090 on PCIe, which is too slow for TP. Eight stages hold all state, with nothing offloaded.
#   shardline train examples/llama_7b_full.yaml dataset=corpus/
model_name_or_path: huggyllama/llama-7b
stage: pt
finetuning_type: full
bf16: true

cutoff_len: 2048

global_batch_size: 16

num_train_epochs: 1
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.01
adam_beta2: 0.95
weight_decay: 0.1

output_dir: out/llama-7b
logging_steps: 10
save_steps: 1000
save_total_limit: 2
