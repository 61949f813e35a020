"""The Hugging Face Trainer under Resurge. Stop it with TERM, start it again, and it resumes.

resurge run with_huggingface.py
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from resurge import HuggingFaceCallback

MODEL = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
sums = tokenizer([f"{a} + {b} = {a + b}" for a in range(10) for b in range(10)])["input_ids"]

callback = HuggingFaceCallback("runs/huggingface", every="10m")
arguments = TrainingArguments(
    "output",
    num_train_epochs=1,
    run_name=callback.run_id,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(MODEL),
    arguments,
    train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in sums],
    callbacks=[callback],
)
trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))
trainer.save_model()
