import sys

import pytest
import torch
import transformers

import tensor_io
from filesystems import errors
from tensor_io.integrations.transformers import CheckpointCallback
from tests.support import servers
from tests.support.command import tensorenv
from tests.support.helpers import environment, flip_bit, names, read, run

pytestmark = pytest.mark.filterwarnings("error::tensor_io.CheckpointWarning")


def make_trainer(output, callback, steps, **options):
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (96, 4))]
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(str(output), max_steps=steps, **quiet, **{"save_steps": 1} | options)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8], callbacks=[callback])


def test_a_damaged_step_is_passed_over_and_leaves_no_folder(tmp_path):
    callback = CheckpointCallback(tmp_path / "run", max_to_keep=2, blocking=False)
    assert callback.fetch_latest() is None
    make_trainer(tmp_path / "first", callback, 3).train()
    assert tensor_io.CheckpointManager(tmp_path / "run").steps() == [2, 3]
    tensorenv("export", tmp_path / "run", tmp_path / "exported")
    assert names(tmp_path / "exported") == names(tmp_path / "first/checkpoint-3")
    flip_bit(tmp_path / "run/ckpt-3.data-00000-of-00001", -1)
    for _ in range(2):  # the second time, the folder is there
        with pytest.warns(tensor_io.CheckpointWarning, match="restored step 2"):
            assert callback.fetch_latest(tmp_path / "second") == str(tmp_path / "second/checkpoint-2")
        assert names(tmp_path / "second") == ["checkpoint-2"]
    for name in names(tmp_path / "first/checkpoint-2"):
        assert read(tmp_path / "second/checkpoint-2" / name) == read(tmp_path / "first/checkpoint-2" / name)


def test_a_new_machine_ends_with_the_best_model(tmp_path):
    worst_is_best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    options = worst_is_best | {"greater_is_better": True, "load_best_model_at_end": True, "learning_rate": 0.01}
    (
        first := make_trainer(tmp_path / "first", CheckpointCallback(tmp_path / "run", max_to_keep=1), 4, **options)
    ).train()
    assert tensor_io.CheckpointManager(tmp_path / "run").steps() == [1, 4]
    (tmp_path / "first").rename(tmp_path / "gone")
    second = make_trainer(tmp_path / "second", callback := CheckpointCallback(tmp_path / "run"), 6, **options)
    second.train(resume_from_checkpoint=callback.fetch_latest())
    assert second.model.lm_head.weight.equal(first.model.lm_head.weight)
    for steps, greater_is_better in [(6, False), (3, True)]:  # an earlier attempt's best is not this one's
        options["greater_is_better"] = greater_is_better
        callback = CheckpointCallback(tmp_path / "attempts", max_to_keep=1)
        make_trainer(tmp_path / str(steps), callback, steps, **options).train()
    assert tensor_io.CheckpointManager(tmp_path / "attempts").steps() == [1, 3]


def test_the_checkpoint_for_sigterm_is_committed(tmp_path):
    trainer = make_trainer(
        tmp_path / "out", CheckpointCallback(tmp_path / "run"), 9, save_steps=9, enable_jit_checkpoint=True
    )
    [listener] = [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]

    def as_on_sigterm(*_):
        listener.jit_manager.is_checkpoint_requested = trainer.state.global_step == 2

    trainer.model.register_forward_hook(as_on_sigterm)
    trainer.train()
    assert (tensor_io.CheckpointManager(tmp_path / "run").steps(), names(tmp_path / "out")) == ([2], ["checkpoint-2"])


def test_another_kind_of_run_is_refused(tmp_path):
    tensor_io.CheckpointManager(tmp_path).save(1, {"step": 1})
    with pytest.raises(errors.InvalidArgumentError, match="no folder of a Trainer's"):
        CheckpointCallback(tmp_path).fetch_latest()


JOB = """
import os, socket, sys, torch
sys.modules["tensorflow"] = None
from tests.judges.integrations.test_transformers import CheckpointCallback, make_trainer

rank = os.environ["RANK"]
os.environ["LOCAL_RANK"] = "0"  # each rank is a machine, with a disk of its own
socket.gethostname = lambda: rank
weights = []
for name, steps in [("whole", 4), ("resumed", 2), ("resumed", 4)]:
    callback = CheckpointCallback(name)
    trainer = make_trainer(f"disk {rank} {len(weights)}", callback, steps, save_steps=2, ddp_backend="gloo")
    trainer.train(resume_from_checkpoint=callback.fetch_latest())
    weights.append(trainer.model.lm_head.weight)
assert weights[0].equal(weights[2]) and not weights[0].equal(weights[1])
torch.distributed.barrier()
os._exit(0)  # gloo's threads can abort a Python that is shutting down
"""


def test_two_machines(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    address = ["--master-addr", "127.0.0.1", "--master-port", servers.free_port()]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *address, "job.py"]
    run(*command, cwd=tmp_path, env=environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"))
    assert {"rng_state_0.pth", "rng_state_1.pth", "model.safetensors"} <= set(
        tensor_io.open(tmp_path / "resumed").files
    )


def test_it_reads_a_step_that_shares_shards_and_ties_weights(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=500)).eval()
    manager = tensor_io.CheckpointManager(tmp_path / "run", max_to_keep=1, format="safetensors", dedupe=True)
    for step in range(3):
        model.transformer.ln_f.bias.data += 1
        manager.save(step, model.state_dict())
    model.config.save_pretrained(tmp_path / "folder")
    tensor_io.copy(manager.path(2), tmp_path / "folder/model.safetensors")
    assert b'lm_head.weight": "model-' not in read(tmp_path / "folder/model.safetensors.index.json")
    loaded, report = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "folder", output_loading_info=True)
    tokens = torch.arange(8)[None]
    assert not any(report.values()) and loaded(tokens).logits.equal(model(tokens).logits)
    manager.restore(into=(fresh := transformers.GPT2LMHeadModel(model.config).eval()))
    assert fresh(tokens).logits.equal(model(tokens).logits)
