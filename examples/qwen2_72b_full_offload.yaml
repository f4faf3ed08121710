# Two nodes of 8 A100-40G, each with 1 TB of host memory, which holds the optimizer's state.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 shardline train examples/qwen2_72b_full_offload.yaml dataset=chats.jsonl
model_name_or_path: Qwen/Qwen2-72B-Instruct
stage: sft
finetuning_type: full
bf16: true
offload_optimizer: auto  # as a DeepSpeed file with offload_optimizer says too

template: qwen
default_system: You are a helpful assistant.  # the template's own is that of Qwen2.5
cutoff_len: 4096

global_batch_size: 128

num_train_epochs: 2
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.05

output_dir: out/qwen2-72b-full
logging_steps: 1
save_steps: 200
save_total_limit: 1  # of 0.87 TB, over both nodes
