"""What needs torchvision: transformers' processor of a vision model. `vision.with_torchvision` runs these."""

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor


def patches_of(model, images, videos):
    """Each medium's patches and grid."""
    processor = AutoProcessor.from_pretrained(model)
    outputs = [processor.image_processor([image], return_tensors="pt") for image in images]
    outputs += [processor.video_processor(videos=[frames], return_tensors="pt") for frames in videos]
    return [list(output.values())[:2] for output in outputs]


def answer(folder, image, frames):
    """The prompt that the saved processor makes of a chat, and the saved model's logits for it."""
    processor, model = AutoProcessor.from_pretrained(folder), AutoModelForImageTextToText.from_pretrained(folder)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "And"}, {"type": "video"}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    with torch.no_grad():
        return prompt, model(**processor(text=[prompt], images=[image], videos=[frames], return_tensors="pt")).logits


def prompts_of(models, text, images, videos, times, fps):
    """By model: the ids of a question about these media, and all their patches.

    `times` are those of the frames. They are passed on as LLaMA-Factory does it, which decides how 0.45 is rounded.
    """
    for kind in ("image", "video"):
        text = text.replace(f"<{kind}>", f"<|vision_start|><|{kind}_pad|><|vision_end|>")
    prompt, found = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n", []
    for model in models:
        metadata = [
            {"fps": fps, "total_num_frames": len(own), "frames_indices": [time * fps for time in own]} for own in times
        ]
        media = {"images": images, "videos": videos, "video_metadata": metadata, "do_sample_frames": False}
        inputs = AutoProcessor.from_pretrained(model)(text=[prompt], **media, return_tensors="pt")
        found.append((inputs.input_ids[0].tolist(), torch.cat([inputs.pixel_values, inputs.pixel_values_videos])))
    return found
