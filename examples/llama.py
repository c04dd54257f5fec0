"""Pretrain a Hugging Face Llama under FSDP2 and tensor parallelism, on a stream of packed text.

It needs transformers, and no network. It trains on GPUs if each worker has one, or else on the CPU.

trimtab run examples/llama.yaml --out runs/llama
torchrun --nproc-per-node 4 examples/llama.py [--data corpus.txt]
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM, get_cosine_schedule_with_warmup
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import trimtab
from trimtab.examples.gpt_ddp import pick_device


class PackedText:
    """Every `count`th document, for ever, end to end in rows of `length` tokens. A token is a byte.

    With its state, a resume need not read again all that has been trained on.
    """

    def __init__(self, documents, length, index, count):
        self.documents, self.length = documents[index::count], length
        self.taken, self.leftover = 0, b""

    def __iter__(self):
        while True:
            while len(self.leftover) < self.length:
                self.leftover += self.documents[self.taken % len(self.documents)].encode() + b"\0"
                self.taken += 1
            row, self.leftover = self.leftover[: self.length], self.leftover[self.length :]
            yield torch.tensor(list(row))

    def state_dict(self):
        return {"taken": self.taken, "leftover": self.leftover}

    def load_state_dict(self, state):
        self.taken, self.leftover = state["taken"], state["leftover"]


def read_documents(path):
    if path:
        return path.read_text(encoding="utf-8").split("\n\n")
    from pydoc_data.topics import topics  # the language reference, which ships with Python

    return "\n\n".join(topics.values()).split("\n\n")


def apply_tensor_parallel(model, mesh):
    """Split each pair of projections by column and then by row, with one all-reduce a pair."""
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)
    # The norms stay whole, but join the mesh: clipping needs all gradients on the same one.
    for norm in model.modules():
        if isinstance(norm, LlamaRMSNorm):
            distribute_module(
                norm,
                mesh,
                input_fn=lambda _, inputs, mesh: DTensor.from_local(inputs[0], mesh),
                output_fn=lambda _, output, mesh: output.to_local(),
            )


def apply_fsdp(model, mesh):
    dtype = torch.float32 if mesh.device_type == "cpu" else torch.bfloat16
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, help="a folder for the final model")
    parser.add_argument("--data", type=Path, help="a text file; blank lines end its documents")
    parser.add_argument("--tensor-parallel", type=int, default=2, help="workers in one replica")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=8, help="rows a step, on all replicas")
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--lr", type=float, default=3e-3)
    return parser.parse_args()


def main():
    args = parse_arguments()
    device = pick_device()
    dist.init_process_group("gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:nccl")
    # The mesh follows the world size, so the job can go on with fewer nodes.
    shape = dist.get_world_size() // args.tensor_parallel, args.tensor_parallel
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=args.heads,
    )
    model = LlamaForCausalLM(config)
    apply_tensor_parallel(model, mesh["tp"])
    apply_fsdp(model, mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    scheduler = get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

    documents = read_documents(args.data)
    run = trimtab.manage(
        model,
        optimizer,
        lambda index, count: PackedText(documents, args.length, index, count),
        global_batch_size=args.batch,
        data_parallel_mesh=mesh["dp"],
        state={"lr": scheduler},
    )
    for step in run.steps(args.steps):
        for tokens in step.micro_batches():
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            step.scale(loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if run.is_leader:
            print(f"step {step.number} loss {loss.item():.4f}")  # of its last micro-batch

    if args.out:
        whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(model, options=whole)  # all gather, and rank 0 keeps them
        if run.is_leader:
            config.save_pretrained(args.out)
            torch.save(weights, args.out / "pytorch_model.bin")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
