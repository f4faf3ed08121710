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
