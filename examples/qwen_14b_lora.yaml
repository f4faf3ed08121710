# Two nodes of one A10-24G, with a slow link and no shared disk. Each holds half of the layers.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 shardline train examples/qwen_14b_lora.yaml dataset=chats.jsonl
model_name_or_path: Qwen/Qwen-14B-Chat
stage: sft
finetuning_type: lora
lora_target: all
fp16: true

template: qwen
default_system: You are a helpful assistant.  # the template's own is that of Qwen2.5
cutoff_len: 1024
val_size: 0.1

global_batch_size: 4

num_train_epochs: 3
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.1

output_dir: out/qwen-14b-lora
logging_steps: 10
eval_strategy: steps
eval_steps: 500
per_device_eval_batch_size: 1
save_steps: 500
plot_loss: true
