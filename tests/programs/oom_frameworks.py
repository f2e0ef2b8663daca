"""Models under real frameworks: three steps, and then a batch that cannot fit if `long` is given."""

import torch
from oom_fixable import WIDTH, gpu_bytes, join_group, layers, step
from torch import nn

LAYERS, RANKS = 8, 4
LLAMA = {"hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 4, "num_attention_heads": 16}
VOCABULARY, LORA_RANK = 32000, 64


def batch(length=4096, dtype=torch.float32):
    return torch.empty(length, WIDTH, dtype=dtype, device="cuda")


def too_long():
    return gpu_bytes() // (4 * WIDTH * 5)


def lora(long=False):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**LLAMA, vocab_size=VOCABULARY, tie_word_embeddings=True)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable()
    model = get_peft_model(model, LoraConfig(r=LORA_RANK, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW(weight for weight in model.train().parameters() if weight.requires_grad)
    for length in (1024, 1024, 1024, *([gpu_bytes() // (VOCABULARY * 5)] if long else [])):
        tokens = torch.zeros(length // 1024, 1024, dtype=torch.long, device="cuda")
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def fsdp2(long=False):
    from torch.distributed.fsdp import fully_shard

    join_group(RANKS)
    model, mesh = layers(LAYERS), torch.distributed.device_mesh.init_device_mesh("cuda", (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        step(model, optimizer, batch())
    if long:
        model(batch(too_long()))


def ddp(bucket_view):
    def keep_local(_, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    join_group(RANKS)
    model = nn.parallel.DistributedDataParallel(layers(LAYERS), init_sync=False, gradient_as_bucket_view=bucket_view)
    model.register_comm_hook(None, keep_local)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(batch(8)).sum().backward()
        optimizer.step()
        held_bytes = torch.cuda.memory_allocated()
        optimizer.zero_grad()
    return {"held_bytes": held_bytes}


def zero(stage, layer_count=LAYERS, ranks=RANKS):
    import deepspeed

    join_group(ranks)
    model = layers(layer_count, torch.bfloat16)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": WIDTH * WIDTH},
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    for _ in range(3):
        engine.backward(engine(batch(dtype=torch.bfloat16)).sum())
        engine.step()
