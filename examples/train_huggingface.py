"""Train a tiny GPT-2 to count, with Hugging Face's Trainer. Nothing is downloaded.

    sshlaunch -H hostfile --hparams examples/train_huggingface.json --hparams-style file examples/train_huggingface.py

On GPUs, take `use_cpu` and `ddp_backend` out of the JSON file. On CPUs each rank trains alone without them.
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments, set_seed

parser = HfArgumentParser(TrainingArguments)
if len(sys.argv) == 2 and sys.argv[1].endswith(".json"):
    [args] = parser.parse_json_file(sys.argv[1])
else:
    [args] = parser.parse_args_into_dataclasses()

set_seed(args.seed)
config = GPT2Config(
    vocab_size=64, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config)
rows = [{"input_ids": row, "labels": row} for row in torch.arange(48)[:, None] + torch.arange(8)]
steps = Trainer(model, args, train_dataset=rows).train().global_step

weights = sum(parameter.double().abs().sum().item() for parameter in model.parameters())
print(f"rank {args.process_index} of {args.world_size}: {steps} steps, weights sum to {weights}")
