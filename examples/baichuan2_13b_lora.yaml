# Two nodes of 2 A800-80G. Each card holds the whole frozen model, and the four exchange only the adapter's gradients.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 shardline train examples/baichuan2_13b_lora.yaml dataset=chats.jsonl
model_name_or_path: baichuan-inc/Baichuan2-13B-Chat
stage: sft
finetuning_type: lora
lora_target: W_pack
bf16: true

template: baichuan2
cutoff_len: 1024

global_batch_size: 32

num_train_epochs: 3
learning_rate: 5.0e-5
lr_scheduler_type: cosine

output_dir: out/baichuan2-13b-lora
logging_steps: 10
save_steps: 1000
plot_loss: true
