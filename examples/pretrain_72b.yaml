# The job of scripts/pretrain_72b.sh, which adds the model, the data, the output folder and the layout.
stage: pt
finetuning_type: full
bf16: true

cutoff_len: 4096
global_batch_size: 256  # a million tokens a step
num_train_epochs: 1

# This rate suits continued pre-training. From scratch, start near 1.5e-4.
learning_rate: 2.0e-5
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
warmup_ratio: 0.01
adam_beta2: 0.95
weight_decay: 0.1

logging_steps: 1
save_total_limit: 2  # of 0.87 TB each, over all nodes
