"""The `shardline` command."""

import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import UserError

USAGE = """\
usage: shardline train [JOB.yaml] [key=value | --key value | --flag]...
       shardline --version

Trains a Hugging Face Llama or Qwen model with tensor, pipeline and data parallelism.
A job has LLaMA-Factory's keys; docs/job-keys.md lists them. The least that it needs:

  shardline train model_name_or_path=MODEL dataset=corpus.jsonl output_dir=out stage=pt finetuning_type=full

The layout:  tensor_model_parallel_size, pipeline_model_parallel_size, global_batch_size
The nodes:   the variables NNODES, NODE_RANK, NPROC_PER_NODE, MASTER_ADDR, MASTER_PORT"""


def main(arguments: Sequence[str] | None = None, worker_command: Sequence[str] = ("-m", "shardline", "train")) -> None:
    """`worker_command` is what torchrun runs for each rank, before the job's arguments."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if {"-h", "--help"} & {command, *rest}:
        print(USAGE)
    elif command == "--version":
        print(f"shardline {__version__}")
    elif command != "train" or not rest:
        sys.exit(USAGE if command in ("", "train") else f"shardline: unknown command `{command}`\n\n{USAGE}")
    else:
        from .train import run_train  # torch takes seconds to import

        try:
            run_train(rest, worker_command)
        except UserError as error:
            sys.exit(f"shardline: error: {error}")
        except KeyboardInterrupt:
            sys.exit(130)
