# Two nodes of 8 GPUs with 80 GB and 25 Gbit/s between them, on videos of up to 32,768 tokens.
#   sbatch --gpus-per-node 8 scripts/train.sbatch examples/qwen2_vl_7b_video.yaml dataset=videos.jsonl
# docs/migrating.md has the same job as LLaMA-Factory's command line, with a `tokenized_path`.
model_name_or_path: Qwen/Qwen2-VL-7B-Instruct
stage: sft
finetuning_type: full
bf16: true

template: qwen2_vl
cutoff_len: 32768
video_max_pixels: 200704  # 256 tokens for two frames
video_maxlen: 240

global_batch_size: 128

num_train_epochs: 1
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.05

output_dir: out/qwen2-vl-7b-video
logging_steps: 1
save_steps: 200
save_total_limit: 2
